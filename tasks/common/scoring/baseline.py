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
    """A lower bound on the number of classes."""


def loss_baseline(outputs: Tensor, targets: Tensor, loss_of: Callable[[Tensor], float], classifies: bool) -> Baseline:
    """Return the losses of the guesses that need no model, as far as the loss accepts them."""
    baseline: Baseline = {}
    with suppress(Exception):  # a loss may refuse zeros, as one does that takes them for variances
        baseline["zero_loss"] = loss_of(torch.zeros_like(outputs))
        if not classifies and targets.is_floating_point() and outputs.numel() == targets.numel():
            baseline["mean_loss"] = loss_of(targets.reshape(outputs.shape).mean(0).expand_as(outputs).to(outputs))
    return baseline


def class_baseline(predicted: Tensor, classes: Tensor) -> Baseline:
    """Return how the predicted classes, one for each sample, compare with always guessing the commonest."""
    if not len(classes):
        return {}
    right, counts = predicted == classes, classes.bincount()
    return {
        "commonest": int(counts.max()) / len(classes),
        "accuracy": int(right.sum()) / len(classes),
        "balanced_accuracy": float((classes.bincount(right.double()) / counts).nanmean()),
        "classes": len(counts),
    }
