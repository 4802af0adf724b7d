"""What a model that has learned nothing would score, so that a run's ending can tell whether its model does better."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

import torch
from torch import Tensor


class Baseline(TypedDict, total=False):
    """Figures on a node's test data. They are logged, so they name no class."""

    zero_loss: float
    """The loss of outputs that are all zero."""
    mean_loss: float
    """The loss of always giving the mean target, where outputs are in the targets' own terms."""
    commonest: float
    """The accuracy of always guessing the commonest class."""
    accuracy: float
    balanced_accuracy: float
    """The mean recall of the classes that are present."""
    classes: int
    """How many classes there are at least."""


def baseline_of(outputs: Tensor, targets: Tensor, loss_of: Callable[[Tensor], float], classifies: bool) -> Baseline:
    baseline: Baseline = {}
    with suppress(Exception):  # a loss may refuse zeros, as one does that takes them for variances
        baseline["zero_loss"] = loss_of(torch.zeros_like(outputs))
        if not classifies and targets.is_floating_point() and outputs.numel() == targets.numel():
            baseline["mean_loss"] = loss_of(targets.reshape(outputs.shape).mean(0).expand_as(outputs).to(outputs))
    has_logits = classifies and outputs.dim() == 2 and outputs.shape[1] > 1
    if has_logits and targets.dim() == 1 and not targets.is_floating_point():
        known = (targets >= 0) & (targets < outputs.shape[1])  # a loss may ignore other targets
        right, targets = (outputs.argmax(1) == targets)[known], targets[known].long()
        if len(targets):
            counts = targets.bincount()
            baseline["commonest"] = int(counts.max()) / len(targets)
            baseline["accuracy"] = int(right.sum()) / len(targets)
            baseline["balanced_accuracy"] = float((targets.bincount(right.double()) / counts).nanmean())
            baseline["classes"] = len(counts)
    return baseline
