"""The two workloads, and the plain training and scoring code that the plain loop and Flower share."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES, BATCH, RATE = 561, 6, 32, 0.01


@dataclass(frozen=True)
class Workload:
    nodes: int
    rounds: int
    epochs: int
    rows: int
    """For each node: 70% to train on, and 20% to test on."""


WORKLOADS = {
    "w1": Workload(nodes=10, rounds=20, epochs=2, rows=1050),
    "w2": Workload(nodes=4, rounds=5, epochs=0, rows=20),
}


def _mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((FEATURES, *widths)):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.3)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], CLASSES))


def w1() -> nn.Module:
    return _mlp(256, 128)


def w2() -> nn.Module:
    return _mlp(4720, 4730)


MODELS = {"w1": w1, "w2": w2}


def write_data(name: str, folder: Path) -> None:
    """Overlapping Gaussian classes, alike on every node, so that a trust method has every neighbour to score."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(CLASSES, FEATURES)) * 0.15
    for node in range(WORKLOADS[name].nodes):
        y = random.permutation(np.arange(WORKLOADS[name].rows) % CLASSES)
        np.savez(folder / f"{node}.npz", x=(centres[y] + random.normal(size=(len(y), FEATURES))).astype("float32"), y=y)


class PlainNode:
    """A node as a tutorial would write it."""

    def __init__(self, name: str, folder: Path, node: int) -> None:
        arrays = np.load(folder / f"{node}.npz")
        x, y = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
        self.epochs, self.samples, test_from = WORKLOADS[name].epochs, len(y) * 7 // 10, len(y) * 8 // 10
        self.loader = DataLoader(TensorDataset(x[: self.samples], y[: self.samples]), BATCH, shuffle=True)
        self.test = x[test_from:], y[test_from:]
        self.model = MODELS[name]()
        self.optimiser = torch.optim.SGD(self.model.parameters(), RATE)

    def train(self) -> float:
        self.model.train()
        total = 0.0
        for _ in range(self.epochs):
            for x, y in self.loader:
                self.optimiser.zero_grad()
                loss = nn.functional.cross_entropy(self.model(x), y)
                loss.backward()
                self.optimiser.step()
                total += loss.item()
        return total

    @torch.no_grad()
    def accuracy(self) -> float:
        x, y = self.test
        return (self.model.eval()(x).argmax(1) == y).float().mean().item()
