"""The training loop's settings, and how far a node has come through its steps and its data."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

from ...tasks.common.batching.batches import Batch

LOOP_KEYS = {
    "steps": "steps",
    "accumulate": "optimiser.accumulate",
    "clip": "optimiser.clip",
    "warmup": "optimiser.warmup",
    "precision": "precision",
}
"""The run setting behind each field of `TrainingOptions`."""


@dataclass(frozen=True)
class TrainingOptions:
    """The training settings beside epochs, batch size and rate. It records which fields were read."""

    steps: int | None = None
    """Optimiser steps in a round, in place of epochs."""
    accumulate: int = 1
    clip: float | None = None
    warmup: int = 0
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    _read: set[str] = field(default_factory=set, init=False, compare=False, repr=False)

    def __getattribute__(self, name: str) -> Any:
        if name in LOOP_KEYS:
            self._read.add(name)
        return super().__getattribute__(name)

    def given(self) -> dict[str, Any]:
        """Return the fields that are not at their defaults. This does not count as reading them."""
        return {name: vars(self)[name] for name in LOOP_KEYS if vars(self)[name] != getattr(TrainingOptions, name)}

    def unread(self) -> list[str]:
        """Return the dotted keys of the settings that were given, and that no training has read so far."""
        return [LOOP_KEYS[name] for name in self.given() if name not in self._read]


class RoundSaver(Protocol):
    """Saves checkpoints within a round, of the loop's state and the node's."""

    def resume(self) -> dict[str, Any] | None:
        """Begin a loop. If the checkpoint is from this loop, restore the node and return the loop's state."""

    def is_due(self) -> bool: ...

    def save(self, loop_state: dict[str, Any]) -> None: ...


@dataclass
class OpenEpoch:
    """An iterator over the task's batches that is kept between rounds, so that none is loaded twice."""

    batches: Iterator[Batch]
    source: tuple[Any, ...]
    """What the batches were made from."""
    position: tuple[int, int]
    generator: torch.Generator


@dataclass
class Progress:
    """What one node's training loop carries from round to round."""

    steps: int = 0
    """The optimiser steps of the whole run."""
    position: tuple[int, int] = (0, 0)
    """Under `--steps`, the epoch, and the number of its batches that have been used."""
    scaler: dict[str, Any] = field(default_factory=dict)
    """The state of fp16's loss scaling."""
    rates: list[list[float]] = field(default_factory=list)
    """The learning rates of each step of this round, by parameter group."""
    open_epoch: OpenEpoch | None = None
    saver: RoundSaver | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "position": self.position, "scaler": self.scaler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.position, self.scaler = state["steps"], state["position"], state["scaler"]
