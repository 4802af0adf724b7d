"""Models with frozen tensors or unusual state, for `--model FILE:NAME`. They import nothing that 0.1.0 lacks."""

from collections import Counter

import torch
from torch import nn

LARGE_BYTES = 200_000_000


class Adapted(nn.Module):
    """A frozen random base with a low-rank adapter, and a constant mask."""

    def __init__(self, inputs, classes, width=600, masked=-torch.inf):
        super().__init__()
        self.base = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width)).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 2), nn.Linear(2, width)
        self.norm, self.out = nn.BatchNorm1d(width), nn.Linear(width, classes)
        self.register_buffer("mask", torch.tensor([0.0, masked]))

    def forward(self, inputs):
        return self.out(self.norm(self.base(inputs) + self.up(self.down(inputs)))) * self.mask.exp().sum()


def finite(inputs, classes):
    return Adapted(inputs, classes, masked=-9.0)


def large(inputs, classes):
    model = Adapted(inputs, classes)
    model.table = nn.Embedding(LARGE_BYTES // 4000, 1000).requires_grad_(False)
    return model


class Late(nn.Module):
    """Copies its student to a frozen teacher at its eighth training step, by a write that torch does not count."""

    def __init__(self, inputs, classes):
        super().__init__()
        self.student, self.teacher = nn.Linear(inputs, classes), nn.Linear(inputs, classes).requires_grad_(False)
        self.steps = 0

    def forward(self, inputs):
        self.steps += self.training
        if self.training and self.steps == 8:
            self.teacher.weight.data.copy_(self.student.weight.data)
        return self.student(inputs) + self.teacher(inputs)


class Stateful(nn.Module):
    """Has extra state, a sparse buffer, a quantised layer, and a running maximum that starts at minus infinity."""

    def __init__(self, inputs, classes):
        super().__init__()
        self.coarse = torch.ao.nn.quantized.dynamic.Linear(inputs, inputs)
        self.coarse.set_weight_bias(torch.quantize_per_tensor(torch.eye(inputs), 0.1, 0, torch.qint8), None)
        self.out, self.seen = nn.Linear(inputs, classes), Counter()
        self.register_buffer("graph", torch.eye(inputs).to_sparse())
        self.register_buffer("peaks", torch.full((2,), -torch.inf))

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]

    def forward(self, inputs):
        if self.training:
            self.seen["samples"] += len(inputs)
            self.peaks[0] = self.peaks[0].maximum(inputs.max())
        return self.out(self.coarse(torch.sparse.mm(self.graph, inputs.T).T))
