"""The weighted mean of models, taken one model at a time."""

import torch
from torch import Tensor

from .common.tensors.weights import Kind, Weights, widen


class RunningMean:
    """Holds one sum however many models it is given. Integer buffers take the largest value.

    The method's extras are not averaged: the result carries those of `fallback`.
    """

    def __init__(self, fallback: Weights) -> None:
        self._fallback = fallback
        self._mean: Weights | None = None
        self._sums: list[Tensor] = []
        self._given: dict[str, float] = {}
        self._total = 0.0

    def add(self, name: str, weights: Weights, weight: float) -> None:
        if weight <= 0:
            return
        self._given[name] = weight
        self._total += weight
        if self._mean is None:
            self._mean = weights.clone()
            self._sums = [widen(block) for block in self._mean.floats]
            return
        for running, block in zip(self._sums, weights.floats, strict=True):
            running.lerp_(widen(block), weight / self._total)
        for largest, block in zip(self._mean.integers, weights.integers, strict=True):
            if not torch.equal(largest, block):
                torch.maximum(largest, block, out=largest)

    def result(self) -> tuple[Weights, dict[str, float]]:
        """The mean, or the fallback if nothing had weight, and each model's share of it."""
        if self._mean is None:
            return self._fallback, {}
        targets = self._mean.floats + self._mean.blocks(Kind.EXTRA)
        for target, source in zip(targets, self._sums + self._fallback.blocks(Kind.EXTRA), strict=True):
            if target.data_ptr() != source.data_ptr():
                target.copy_(source)
        return self._mean, {name: weight / self._total for name, weight in self._given.items()}
