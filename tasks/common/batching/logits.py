"""Finds a classifier's logits in its outputs, and lays them out as one row for each prediction."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def logits_in(outputs: Any) -> Tensor | None:
    """Return the outputs if they are a tensor, or else their `logits` or their first item. None if there is none."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits")
    elif hasattr(outputs, "logits"):
        outputs = outputs.logits
    elif isinstance(outputs, list | tuple) and outputs:
        outputs = outputs[0]
    return outputs if isinstance(outputs, Tensor) and outputs.is_floating_point() else None


def two_columns(logits: Tensor) -> Tensor:
    """Return a binary classifier's single logits as two for each, whose softmax is the sigmoid."""
    return torch.stack([-logits, logits], -1) / 2


def classes_last(logits: Tensor, targets: Tensor) -> Tensor | None:
    """Return the logits with the classes in their last dimension, or None unless each target has one row of them."""
    if logits.numel() == targets.numel():
        is_single = logits.ndim < 2 or 1 in (logits.shape[1], logits.shape[-1])
        return two_columns(logits.reshape(targets.shape)) if is_single else None
    if logits.ndim < 2:
        return None
    shape = targets.shape
    if targets.ndim == logits.ndim:
        shape = targets.squeeze(1 if shape[1] == 1 else -1).shape
    is_second, is_last = shape == logits.shape[:1] + logits.shape[2:], shape == logits.shape[:-1]
    if is_second and is_last:
        # A sequence is as long as there are classes. A linear layer leaves the classes adjacent in memory.
        is_second = logits.ndim > 3 or logits.stride(1) == 1
    if is_second:
        return logits.movedim(1, -1)
    is_flattened = targets.ndim == 1 and len(targets) == logits.shape[:-1].numel()
    return logits if is_last or is_flattened or (logits.ndim == 2 and targets.numel() == len(logits)) else None


def class_rows(outputs: Any, targets: Any) -> tuple[Tensor, Tensor] | None:
    """Return logits `[rows, classes]` and class numbers `[rows]`, without the targets that name no class.

    Returns None for multi-label and soft targets, and for anything else that has not one class for each prediction.
    """
    logits = outputs if isinstance(outputs, Tensor) else logits_in(outputs)
    if logits is None or not isinstance(targets, Tensor):
        return None
    if not (logits.ndim == 2 and targets.ndim == 1 and logits.shape[1] > 1 and logits.shape[0] == targets.shape[0]):
        if (logits := classes_last(logits, targets)) is None:
            return None
        logits, targets = logits.reshape(-1, logits.shape[-1]), targets.reshape(-1)
    if targets.dtype != torch.int64:
        if targets.is_floating_point() and bool((targets != targets.round()).any()):
            return None
        targets = targets.long()
    if targets.numel():
        lowest, highest = targets.aminmax()
        if lowest.item() < 0 or highest.item() >= logits.shape[1]:
            is_class = (targets >= 0) & (targets < logits.shape[1])
            return logits[is_class], targets[is_class]
    return logits, targets
