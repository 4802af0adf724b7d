"""The one way in which training, scoring, judging and the audit make a task's batches and run a model on them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .base import Step, Task
from .batches import Batch, Samples, take

Criterion = Callable[[Any, Any], Tensor]
"""From a batch's outputs and targets to its mean loss."""


def runs_plainly(task: Task) -> bool:
    """Whether the task runs an `(inputs, targets)` batch as `loss(model(inputs), targets)`."""
    return type(task).run_batch is Task.run_batch


def run_step(task: Task, model: nn.Module, batch: Batch, criterion: Criterion | None = None) -> Step:
    """Run the model on a batch. A `criterion` takes the place of the task's loss."""
    if criterion is None or criterion == task.loss:
        step = task.run_batch(model, batch)
        return Step(step) if isinstance(step, Tensor) else Step(*step)
    outputs, targets = outputs_of(task, model, batch)
    return Step(criterion(outputs, targets), outputs, targets)


def outputs_of(task: Task, model: nn.Module, batch: Batch) -> tuple[Any, Any]:
    """Return a batch's outputs and targets, without the loss where that can be spared."""
    if runs_plainly(task) and isinstance(batch, list | tuple):
        return model(batch[0]), batch[1]
    return run_step(task, model, batch)[1:]


def batch_of(task: Task, samples: Samples, indices: Tensor) -> Batch:
    """Return exactly these samples, in this order, as one of the task's batches on the CPU."""
    return take(samples, indices)


def scoring_size(task: Task, model: nn.Module) -> int:
    """Return the most samples that are scored at once."""
    return 256


def scoring_batches(task: Task, model: nn.Module, samples: Samples, indices: Tensor | None = None) -> Iterator[Batch]:
    """Yield these samples, or all, once each and in order, in batches on the CPU that follow the run's batch size."""
    indices = torch.arange(len(samples)) if indices is None else indices
    return (batch_of(task, samples, piece) for piece in indices.split(scoring_size(task, model)))
