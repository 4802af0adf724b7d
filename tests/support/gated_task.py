"""A tiny task, and some odd models, for tests with real daemons. Files in the working folder hold a node back."""

import ctypes
import gc
import os
import random
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from covey.methods.base import Method
from covey.node.learning.trial import IN_TRIAL
from covey.seeds import derive_seed
from covey.settings import Settings
from covey.tasks.base import Task

FEATURES, CLASSES = 8, 3


class Oddities(nn.Module):
    """Every kind of tensor that a state dict can hold."""

    def __init__(self):
        super().__init__()
        self.first, self.twin = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, FEATURES)
        self.twin.weight = self.first.weight
        self.norm, self.head = nn.BatchNorm1d(FEATURES), nn.Linear(FEATURES, CLASSES).bfloat16()
        self.scale, self.nothing = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.empty(0, 4))
        self.frozen = nn.Parameter(torch.randn(5), requires_grad=False)
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.register_buffer("large", torch.tensor([2**62 + 1, -3]))
        self.register_buffer("half_precision", torch.randn(3).half())
        self.register_buffer("double_precision", torch.randn(3).double())
        self.register_buffer("waves", torch.randn(3, dtype=torch.complex64))
        self.register_buffer("transposed", torch.randn(3, 4).t())
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, inputs):
        self.calls = self.calls + self.training
        return self.head(self.norm(self.twin(self.first(inputs))).bfloat16()) * self.scale


class Gated(Task):
    name = "toy"
    classifies = True

    class Options(Settings):
        model: str = "norm"
        ballast: int = 0
        """Further floats in the model."""
        seconds: float = 0.0
        """Each training takes up to this much longer, at random, which shuffles the order of arrival."""
        slow: dict[str, float] = {}  # noqa: RUF012
        burn: float = 0.0
        """Seconds of CPU time that each training spends."""
        raises: tuple[str, ...] = ()
        poisoned: tuple[str, ...] = ()
        hold_by: str = "sleeping"
        """Or `spinning`, or `locking`, which keeps the interpreter lock for good."""

    trainings = scorings = 0

    def data(self, node):
        generator = torch.Generator().manual_seed(derive_seed(0, node))
        labels = torch.randint(CLASSES, (60 + 10 * self.setup.nodes.index(node) % 40,), generator=generator)
        inputs = 2 * torch.eye(FEATURES)[labels] + torch.randn(len(labels), FEATURES, generator=generator)
        parts = self.divide(TensorDataset(inputs.bfloat16() if "bf16" in self.options.model else inputs, labels), node)
        parts.train.owner = parts.validation.owner = parts.test.owner = node
        return parts

    def model(self):
        if self.options.model == "odd":
            return Oddities()
        norm = nn.Identity() if "plain" in self.options.model else nn.BatchNorm1d(16)
        dropout = nn.Identity() if self.options.model == "steady" else nn.Dropout(0.1)
        model = nn.Sequential(nn.Linear(FEATURES, 16), norm, nn.ReLU(), dropout, nn.Linear(16, CLASSES))
        if self.options.ballast:
            model.ballast = nn.Parameter(torch.empty(self.options.ballast).fill_(0.5))
            model.ballast.data[-1] = 7
        return model.bfloat16() if "bf16" in self.options.model else model

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs.float(), targets)

    def metrics(self, outputs, targets):
        return {"accuracy": (outputs.argmax(1) == targets).float().mean()}

    def wait_at(self, gate):
        hold = Path(f"hold-{gate}")
        if hold.exists() and IN_TRIAL not in os.environ:
            Path("held").touch()
            while hold.exists():
                if self.options.hold_by == "sleeping":
                    time.sleep(0.01)
                elif self.options.hold_by == "locking":
                    ctypes.PyDLL(None).sleep(1000)

    def score(self, model, samples, device):
        self.scorings += 1
        self.wait_at(f"{getattr(samples, 'owner', '')}-scoring {self.scorings}")
        return super().score(model, samples, device)

    def pass_gate(self, node):
        if IN_TRIAL in os.environ:
            return
        self.trainings += 1
        self.wait_at(f"{node}-{self.trainings}")
        time.sleep(random.SystemRandom().uniform(0, self.options.seconds) + self.options.slow.get(node, 0))
        began = time.thread_time()
        while time.thread_time() - began < self.options.burn:
            torch.ones(200, 200) @ torch.ones(200, 200)
        if node in self.options.raises and self.trainings == 2:
            raise RuntimeError("the trainer broke")

    def batches(self, samples, size, generator):
        self.pass_gate(samples.owner)
        for inputs, targets in super().batches(samples, size, generator):
            yield inputs * (float("nan") if samples.owner in self.options.poisoned else 1), targets


class GatedDicts(Gated):
    """Each batch is a dict of the model's arguments, and the model returns its loss."""

    name = "toy"
    loss = Task.loss

    class Model(nn.Sequential):
        def forward(self, features, labels):
            logits = super().forward(features)
            return {"loss": nn.functional.cross_entropy(logits.float(), labels), "logits": logits}

    def model(self):
        return self.Model(*super().model())

    def collate(self, samples):
        return dict(zip(("features", "labels"), super().collate(samples), strict=True))

    def batches(self, samples, size, generator):
        self.pass_gate(samples.owner)
        yield from Task.batches(self, samples, size, generator)


class Gauged(Gated):
    name = "toy"

    def score(self, model, samples, device):
        return super().score(model, samples, device) | {"gpu_bytes": torch.cuda.max_memory_allocated()}


class Tattler(Method):
    """Keeps a tensor private, carries a count with the model, and tells each node a secret."""

    modes = ("leader", "gossip")

    def shares(self, tensor):
        return not tensor.startswith("4.")

    def train(self, site):
        heard = {
            "carried": site.carried.get("count", 0),
            "told": float(site.feedback.get("to") == f"secret for {site.name}"),
        }
        return super().train(site) | heard

    def combine(self, site, updates):
        outcome = super().combine(site, updates)
        outcome.carried["count"] = site.carried.get("count", 0) + 1
        outcome.feedback.update({name: {"to": f"secret for {name}"} for name in outcome.used})
        return outcome


class Hesitant(Method):
    """Can be held in `combine`, after it has read one update."""

    def weigh(self, site, update):
        site.task.wait_at(f"{site.name}-combining {site.round}")
        return super().weigh(site, update)


class Census(Method):
    """Now and then counts its daemon's tensors, and the blocks of memory that all its objects and queues take."""

    def train(self, site):
        notes = super().train(site)
        if site.round % 50:
            return notes
        gc.collect()
        blocks = sys.getallocatedblocks()
        return {"blocks": blocks, "tensors": sum(type(each) is torch.Tensor for each in gc.get_objects())}
