"""The one way in which training, scoring, judging and the audit make a task's batches and run a model on them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....errors import InputError
from ..hooks import Hooks, checked_loss, is_overridden, where, wrong_return
from .batches import Batch, Samples, to_device
from .collation import Collation, NotOneBatchError, collation_of, require_indexable
from .collation import training_batches as training_batches
from .forward import call_model, missing_loss, missing_targets, split_loss, uses_models_loss
from .pairing import settle_pairing
from .scoring_size import scoring_size as scoring_size

Criterion = Callable[[Any, Any], Tensor]
"""From a batch's outputs and targets to its mean loss."""


class Step(NamedTuple):
    """What a model made of one batch."""

    loss: Tensor
    outputs: Any = None
    targets: Any = None


def runs_plainly(task: Hooks) -> bool:
    """Return whether the task runs an `(inputs, targets)` batch as `loss(model(inputs), targets)`."""
    return not is_overridden(task.run_batch)


def default_step(task: Hooks, model: nn.Module, batch: Batch) -> Step:
    """Run a batch as `Task.run_batch` does by default. Raises an InputError that says what to override if it cannot."""
    returned, targets = call_model(task, model, batch)
    if uses_models_loss(task, batch):
        loss, outputs = split_loss(returned)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise missing_loss(task, model, batch, returned)
        return Step(checked_loss(model, loss), outputs, targets)
    try:
        loss = task.loss(returned, targets)
    except (TypeError, AttributeError) as error:
        if targets is None:
            raise missing_targets(task, batch) from error
        raise
    return Step(checked_loss(task.loss, loss), returned, targets)


def run_step(task: Hooks, model: nn.Module, batch: Batch, criterion: Criterion | None = None) -> Step:
    """Run the model on a batch. A `criterion` takes the place of the task's loss."""
    if criterion is not None and criterion != task.loss:
        outputs, targets = required_outputs(task, model, batch, "this method's or head's loss")
        return Step(checked_loss(criterion, criterion(outputs, targets)), outputs, targets)
    if runs_plainly(task):
        return default_step(task, model, batch)
    step = task.run_batch(model, batch)
    loss, *rest = step if isinstance(step, tuple) and len(step) == 3 else (step,)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
        expected = "the batch's mean loss as a tensor of one number, or the tuple (loss, outputs, targets)"
        raise wrong_return(task.run_batch, loss, expected)
    return Step(checked_loss(task.run_batch, loss), *rest)


def outputs_of(task: Hooks, model: nn.Module, batch: Batch) -> tuple[Any, Any]:
    """Return a batch's outputs and targets, without the loss where that can be spared. Either may be None."""
    loss: Tensor | None = None
    if runs_plainly(task):
        outputs, targets = call_model(task, model, batch)
        if uses_models_loss(task, batch):
            loss, outputs = split_loss(outputs)
    else:
        loss, outputs, targets = run_step(task, model, batch)
    settle_pairing(task, batch, loss, outputs, targets)
    return outputs, targets


def missing_outputs(task: Hooks, model: nn.Module, purpose: str) -> InputError:
    """Return the error for a step that gave only a loss, when `purpose` needs the outputs."""
    if runs_plainly(task):
        return InputError(f"{where(model)} returned no outputs, which {purpose} needs; return `logits` with any `loss`")
    return InputError(
        f"{where(task.run_batch)} returned only a loss, but {purpose} needs outputs; return (loss, outputs, targets)"
    )


def required_outputs(task: Hooks, model: nn.Module, batch: Batch, purpose: str) -> tuple[Any, Any]:
    """Return a batch's outputs and targets. Raises an InputError that names `purpose` if there are no outputs."""
    outputs, targets = outputs_of(task, model, batch)
    if outputs is None:
        raise missing_outputs(task, model, purpose)
    return outputs, targets


def class_logits_of(task: Hooks, outputs: Any, targets: Any) -> tuple[Tensor, Tensor] | None:
    """Return the task's `class_logits`. Raises an InputError if an override gives something of another form."""
    pair: Any = None if outputs is None else task.class_logits(outputs, targets)
    if pair is None or not is_overridden(task.class_logits):
        return pair  # type: ignore[no-any-return]
    expected = "None, or the tuple (logits of shape [rows, classes], integer class numbers of shape [rows])"
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(part, Tensor) for part in pair)):
        raise wrong_return(task.class_logits, pair, expected)
    logits, classes = pair
    if logits.ndim != 2 or not logits.is_floating_point():
        raise wrong_return(task.class_logits, logits, expected)
    if classes.shape != logits.shape[:1] or classes.is_floating_point():
        raise wrong_return(task.class_logits, classes, expected)
    return logits, classes.long()


def settle_collation(
    task: Hooks, model: nn.Module, samples: Samples, device: torch.device, has_targets: bool = True
) -> Collation:
    """Decide how the task's samples are batched for scoring. The first call may run the model on two of them.

    Unless `has_targets`, the samples' targets are placeholders, on which the loss cannot be tried.
    """

    @torch.no_grad()
    def accepts(batch: Batch) -> bool:
        try:
            outputs, targets = call_model(task, model, to_device(batch, device))
            if has_targets:
                task.loss(outputs, targets)
        except Exception:
            return False
        return has_targets or not isinstance(outputs, Tensor) or outputs.shape[:1] == targets.shape[:1]

    return collation_of(task, samples, accepts)


def batch_of(task: Hooks, samples: Samples, indices: Tensor) -> Batch:
    """Return exactly these samples, in this order, as one of the task's batches on the CPU."""
    return collation_of(task, samples).make(samples, indices)


def _split(indices: Tensor, size: int) -> list[Tensor]:
    """Avoids a last batch of one sample, on which a model's `squeeze()` would also drop the batch dimension."""
    if size > 2 and len(indices) > size and len(indices) % size == 1:
        return [*indices[:-2].split(size), indices[-2:]]
    return list(indices.split(size)) if len(indices) else []


def counted_batches(
    task: Hooks, samples: Samples, size: int, indices: Tensor | None = None
) -> Iterator[tuple[Batch, int]]:
    """Yield these samples, or all, once each and in order, as batches of at most `size`, each with its length."""
    require_indexable(task, samples)
    size = 1 if len(samples) and collation_of(task, samples).is_single else size
    for piece in _split(torch.arange(len(samples)) if indices is None else indices, size):
        try:
            batch = batch_of(task, samples, piece)
        except NotOneBatchError:  # it limits a batch's tokens, say
            if len(piece) == 1:
                raise
            yield from counted_batches(task, samples, len(piece) // 2, piece)
        else:
            yield batch, len(piece)


def trial_size(task: Hooks) -> int:
    """Return the size of a batch on which a model is tried: two samples, unless the run's batches have one."""
    return min(2, int(task.setup.batch_size))


def first_batches(task: Hooks, model: nn.Module, samples: Samples) -> Iterator[Batch]:
    """Yield the first two samples in the task's batches, to try a model that is on the CPU."""
    settle_collation(task, model, samples, torch.device("cpu"))
    return (batch for batch, _ in counted_batches(task, samples, trial_size(task), torch.arange(len(samples))[:2]))


def scoring_batches(task: Hooks, model: nn.Module, samples: Samples, indices: Tensor | None = None) -> Iterator[Batch]:
    """Yield these samples, or all, once each and in order, in batches on the CPU that follow the run's batch size."""
    return (batch for batch, _ in counted_batches(task, samples, scoring_size(task, model, samples), indices))
