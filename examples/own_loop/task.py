import torch
from torch import nn
from torch.utils.data import TensorDataset

from covey.tasks.base import Task


class Waves(Task):
    def data(self, node):
        inputs = 6 * torch.rand(400, 1, generator=torch.Generator().manual_seed(self.setup.nodes.index(node))) - 3
        return self.divide(TensorDataset(inputs, inputs.sin()), node)

    def model(self):
        return nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def loss(self, outputs, targets):
        return nn.functional.mse_loss(outputs, targets)

    def train_round(self, training):
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(training.optimiser, len(training.batches))
        for inputs, targets in training.batches.resumable(schedule):
            training.optimiser.zero_grad()
            self.loss(training.model(inputs), targets).backward()
            training.optimiser.step()
            schedule.step()
