"""What a task's own training loop is handed."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from .batches import Batch, Samples


@dataclass(frozen=True)
class Training:
    """One node's training in one round."""

    model: nn.Module
    optimiser: torch.optim.Optimizer
    batches: Iterable[Batch]
    """The round's batches, on the device, as `--epochs` or `--steps` ask."""
    samples: Samples
    device: torch.device
    node: str
    round: int
