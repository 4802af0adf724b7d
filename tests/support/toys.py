"""Tiny seeded tasks for the methods' tests, and hand-made updates for their test vectors."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from covey.methods.base import Update
from covey.seeds import derive_seed
from covey.settings import Settings
from covey.tasks.base import Parts, Task
from support.federation import Federation

FEATURES = 12
CLASSES = 4


class Blobs(Task):
    """Gaussian clusters, one to a class."""

    name = "toy"
    classifies = True

    class Options(Settings):
        train: int = 64
        validation: int = 16
        groups: int = 1
        """Node i is in group i % groups, and each group gives the same inputs other targets."""
        skew: float = 0.0
        """The share of a node's samples that come from one class."""
        bf16: bool = False

    @property
    def dtype(self):
        return torch.bfloat16 if self.options.bf16 else torch.float32

    def data(self, node):
        index = self.setup.nodes.index(node)
        generator = torch.Generator().manual_seed(derive_seed(self.setup.seed, node))
        sizes = [self.options.train, self.options.validation, 200]
        inputs, targets = self.draw(sum(sizes), index, generator)
        return Parts(*map(TensorDataset, inputs.to(self.dtype).split(sizes), targets.split(sizes)))

    def draw(self, count, index, generator):
        labels = torch.randint(CLASSES, (count,), generator=generator)
        labels[torch.rand(count, generator=generator) < self.options.skew] = index % CLASSES
        inputs = 2.5 * torch.eye(FEATURES)[labels] + torch.randn(count, FEATURES, generator=generator)
        return inputs, (labels + index % self.options.groups) % CLASSES

    def model(self):
        layers = nn.Linear(FEATURES, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, CLASSES)
        return nn.Sequential(*layers).to(self.dtype)

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs.float(), targets)

    def metrics(self, outputs, targets):
        return {"accuracy": (outputs.argmax(1) == targets).float().mean()}


class Line(Blobs):
    """Regression on a line, which the second group sees upside down."""

    name = "toy"
    classifies = False

    def draw(self, count, index, generator):
        inputs = torch.randn(count, FEATURES, generator=generator)
        slope = (-1) ** (index % self.options.groups) * 0.3
        return inputs, slope * inputs.sum(1, keepdim=True) + 0.5 * torch.randn(count, 1, generator=generator)

    def model(self):
        return nn.Linear(FEATURES, 1)

    def loss(self, outputs, targets):
        return nn.functional.mse_loss(outputs, targets)

    def metrics(self, outputs, targets):
        return {}


class Point(Blobs):
    """A model that is nothing but two parameters, which it returns as the logits of two classes."""

    name = "toy"

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.theta = nn.Parameter(torch.zeros(2))

        def forward(self, inputs):
            return self.theta.expand(len(inputs), 2)

    def draw(self, count, index, generator):
        return torch.zeros(count, 1), torch.zeros(count, dtype=torch.long)

    def model(self):
        return self.Model()


def toy(method, settings=None, task="Blobs", options=None, **run):
    """A small federation on one of the tasks above. `settings` are the method's, and `options` the task's."""
    tables = {method: settings or {}, "toy": options or {}}
    run = {"nodes": 4, "rounds": 6, "batch_size": 16} | run
    return Federation(method=method, task=f"{__file__}:{task}", tables=tables, **run)


def combine_points(method, points, settings=None, round=1, **run):
    """The outcome at node 0 when the nodes hold these points, and the point that it comes to."""
    federation = toy(method, settings, "Point", nodes=len(points), **run)
    updates = []
    for name, point in zip(federation.names, points, strict=True):
        weights = federation.experiment.first.clone()
        weights.tensors["theta"].copy_(torch.tensor(point))
        updates.append(Update(name, weights, 10))
    federation.site("0").weights = updates[0].weights
    outcome = federation.learners["0"].combine(round, iter(updates))
    return outcome, outcome.weights.tensors["theta"].tolist()


def same_models(one, other):
    pairs = ((one.learners[name].state_dict(), other.learners[name].state_dict()) for name in one.names)
    return all(torch.equal(first[key], second[key]) for first, second in pairs for key in first)
