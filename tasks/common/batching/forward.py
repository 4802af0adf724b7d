"""How a model is called on a batch when the task does not override `run_batch`, and what to say when that fails."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from torch import Tensor, nn

from ....errors import InputError
from ..hooks import Hooks, describe, is_overridden, where
from .batches import LABELS, Batch
from .nests import children

OVERRIDE = "give the task a method run_batch(self, model, batch) that returns (loss, outputs, targets)"


@cache
def _arguments(forward: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(forward).parameters


def _fits(model: nn.Module, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _batch_source(task: Hooks) -> str:
    if makers := [hook for hook in (task.batches, task.collate) if is_overridden(hook)]:
        return where(makers[0])
    return f"{where(task.data)} or {where(task.read)}" if is_overridden(task.read) else where(task.data)


def _call_with_inputs(task: Hooks, model: nn.Module, inputs: Any) -> Any:
    try:
        return model(inputs)
    except Exception as error:
        wants_keywords = isinstance(inputs, Mapping) and inputs.keys() <= _arguments(type(model).forward).keys()
        if not wants_keywords and _fits(model, inputs):
            raise
        raise InputError(
            f"{where(model)} takes several arguments, but a batch of (inputs, targets) is run as model(inputs), and "
            f"the inputs from {_batch_source(task)} are {describe(inputs)}; make each sample one dict of the "
            f"model's arguments and `{LABELS}`, or {OVERRIDE}"
        ) from error


def _call_with_keywords(task: Hooks, model: nn.Module, batch: Mapping[str, Any]) -> Any:
    hides_labels = is_overridden(task.loss) and LABELS not in _arguments(type(model).forward)
    arguments = {key: value for key, value in batch.items() if not (hides_labels and key == LABELS)}
    try:
        return model(**arguments)
    except TypeError as error:
        if _fits(model, **arguments):
            raise
        advice = f"name the keys as the model's arguments and the targets `{LABELS}`"
        if _fits(model, **{key: value for key, value in arguments.items() if key != LABELS}):
            advice = "give the task a method loss(self, outputs, targets)"
        raise InputError(
            f"{where(model)} cannot be called as model(**batch) ({error}), where the batch from "
            f"{_batch_source(task)} is {describe(batch)}; {advice}, or {OVERRIDE}"
        ) from error


def call_model(task: Hooks, model: nn.Module, batch: Batch) -> tuple[Any, Any]:
    """Return what the model gives for a batch, and the batch's targets. Raises an InputError for other forms."""
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return _call_with_inputs(task, model, batch[0]), batch[1]
    if isinstance(batch, Mapping):
        return _call_with_keywords(task, model, batch), batch.get(LABELS)
    raise InputError(
        f"a batch from {_batch_source(task)} is {describe(batch)}; "
        f"it should be (inputs, targets) or a dict of the model's arguments, or else {OVERRIDE}"
    )


def uses_models_loss(task: Hooks, batch: Batch) -> bool:
    """Return whether the model is expected to compute this batch's loss itself."""
    return not is_overridden(task.loss) and isinstance(batch, Mapping)


def split_loss(returned: Any) -> tuple[Tensor | None, Any]:
    """Return the loss that a model computed, if any, and its outputs: the `logits`, or else all the rest."""
    if isinstance(returned, Tensor):
        return (returned, None) if returned.ndim == 0 else (None, returned)
    items = children(returned) or getattr(returned, "__dict__", {})
    if isinstance(first := items.get(0), Tensor) and first.ndim == 0:
        return first, returned[1] if len(returned) > 1 else None
    if "logits" in items:
        return items.get("loss"), items["logits"]
    return items.get("loss"), returned if "loss" not in items or len(items) > 1 else None


def missing_loss(task: Hooks, model: nn.Module, batch: Batch, returned: Any) -> InputError:
    """Return the error for a model that gave no loss, in a task that has none either."""
    labels = "" if LABELS in batch else f"put the targets under `{LABELS}` in the batches from {_batch_source(task)}, "
    return InputError(
        f"{where(model)} returned {describe(returned)}, with no `loss` of one number, and {type(task).__name__} has "
        f"no loss either; {labels}give the task a method loss(self, outputs, targets), or {OVERRIDE}"
    )


def missing_targets(task: Hooks, batch: Batch) -> InputError:
    """Return the error for a task's loss that failed on a batch without targets."""
    return InputError(
        f"{where(task.loss)} got no targets, as a batch from {_batch_source(task)} is {describe(batch)}; "
        f"put the targets under `{LABELS}`, or {OVERRIDE}"
    )
