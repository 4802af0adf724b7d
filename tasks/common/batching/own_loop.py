"""What a task's own training loop, `Task.train_round`, is handed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from .batches import Batch, Samples


class Stateful(Protocol):
    """Anything that saves its state as torch's schedulers and gradient scalers do."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class Loader(Protocol):
    """A round's batches on the device: all of its `--epochs`, or one batch for each of its `--steps`."""

    def __iter__(self) -> Iterator[Batch]:
        """Yield the batches. Iterating again gives as many new ones."""

    def __len__(self) -> int:
        """Return the number of batches. Raises `TypeError` if the task's `batches` has no length."""

    def resumable(self, *stateful: Stateful) -> Iterator[Batch]:
        """Yield the batches, and let a long round be checkpointed after a step and go on from there after a restart.

        The model, the optimiser, `memory` and the objects given here are restored; local variables are not.
        """


@dataclass(frozen=True)
class Training:
    """One node's training in one round."""

    model: nn.Module
    """In training mode, and holding the round's first weights. Change it in place."""
    optimiser: torch.optim.Optimizer
    """It keeps its state between rounds. Each round begins at the run's learning rate."""
    batches: Loader
    samples: Samples
    """The node's training set, for a loop that makes its own batches."""
    epochs: int
    batch_size: int
    device: torch.device
    head: nn.Module | None
    """What the task's `head` made for this node. The optimiser has its parameters too."""
    memory: dict[str, Any]
    """The node's own state through rounds and restarts: tensors and JSON values, nested at will."""
    node: str
    round: int
    """From 1."""
    rounds: int
