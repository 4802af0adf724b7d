"""Small tasks for the tests of the training loop, which record the samples that they are trained on."""

import random
import threading
import time
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from covey.node.learning.partial_round import FILE_NAME, SHORTEST_INTERVAL
from covey.tasks.base import Parts, Task
from support.federation import Federation

SAMPLES = 22


class Numbered(Dataset):
    """Each sample's first feature is its number. Loading draws from all three global generators."""

    def __init__(self, inputs, targets):
        self.inputs, self.targets, self.loaded = inputs, targets, []

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.loaded.append(int(index))
        noise = torch.rand(()) + random.random() + np.random.rand()
        return self.inputs[index] + torch.tensor([0, 0.01, 0]) * noise, self.targets[index]


class Plain(Task):
    """A linear regression with no randomness beyond the order of its samples."""

    name = "plain_task"

    def tensors(self, node):
        inputs = torch.randn(SAMPLES, 3, generator=torch.Generator().manual_seed(int(node)))
        inputs[:, 0] = torch.arange(SAMPLES) / SAMPLES
        return inputs, inputs.sum(1, keepdim=True) + 1

    def data(self, node):
        return Parts(*[TensorDataset(*self.tensors(node))] * 3)

    def model(self):
        return nn.Linear(3, 1)

    def loss(self, outputs, targets):
        return nn.functional.mse_loss(outputs.float(), targets)


class Noisy(Plain):
    """With random augmentation, dropout and BatchNorm."""

    def data(self, node):
        held_out = super().data(node).test
        return Parts(Numbered(*self.tensors(node)), held_out, held_out)

    def model(self):
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 1))


class Loaded(Noisy):
    def batches(self, samples, size, generator):
        return DataLoader(samples, size, shuffle=True)  # which leaves the order to the global generator


class Endless(Noisy):
    def batches(self, samples, size, generator):
        while True:
            rows = torch.randint(len(samples), (size,), generator=generator)
            yield torch.utils.data.default_collate([samples[row] for row in rows])


class Cycling(Noisy):
    """Endless, in a fixed order, and with a period that is not the number of samples."""

    def batches(self, samples, size, generator):
        for start in count(0, size):
            yield torch.utils.data.default_collate([samples[row % (SAMPLES - 1)] for row in range(start, start + size)])


class OwnLoop(Noisy):
    """The loop that Covey would have run."""

    def train_round(self, training):
        for inputs, targets in training.batches:
            training.optimiser.zero_grad()
            self.loss(training.model(inputs), targets).backward()
            training.optimiser.step()


class Long(Noisy):
    """While the file `hold` exists, the steps after the first 100 are slow, and stop once one has been checkpointed."""

    calls = 0

    def loss(self, outputs, targets):
        if outputs.requires_grad and threading.current_thread() is not threading.main_thread():  # in a daemon
            self.calls += 1
            with Path("steps").open("a") as steps:
                steps.write(".")
            if self.calls > 100 and Path("hold").exists():
                while Path("run/nodes/0", FILE_NAME).exists() and Path("hold").exists():
                    Path("held").touch()
                    time.sleep(0.01)
                time.sleep(SHORTEST_INTERVAL)
        return super().loss(outputs, targets)


def federation(task, file=__file__, **settings):
    settings = {"method": "fedavg", "nodes": 1, "rounds": 4, "batch_size": 4, "lr": 0.05} | settings
    return Federation(task=f"{file}:{task}", **settings)


def flat(federation, name="0"):
    """A node's whole model as one vector."""
    return torch.cat([tensor.flatten().double() for tensor in federation.learners[name].state_dict().values()])
