"""Keeps a node's label frequencies out of its model, by adding them to the logits during training."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...tasks.common.batching.forward import uses_models_loss
from ...tasks.common.batching.steps import run_step, runs_plainly
from ...tasks.common.randomness import generators_kept
from ..base import Site
from ..common.layers import WEIGHT_LAYERS, main_tensor, with_tensor
from ..common.records import draw_indices, first_records
from .logits import class_logits, logits_over

PRIOR_RECORDS = 256
PRIOR_STEPS = 10


def label_shift(site: Site) -> Tensor:
    """Return what to add to the model's logits so that it predicts each class as often as the node has it.

    With that given during training, the model has no reason to learn it. The first rounds get less than all of it,
    so that the model does learn how common each class is in the federation as a whole.
    """
    logits, targets = logits_over(site, draw_indices(site, PRIOR_RECORDS, site.generator("prior")))
    wanted, shift = targets.bincount(minlength=logits.shape[1]).log1p(), torch.zeros(logits.shape[1])
    for _ in range(PRIOR_STEPS):
        shift += wanted - (logits + shift).softmax(1).sum(0).log1p()
    # What goes far beyond the node's own skew is an error of the model, which training should see and correct.
    skew = wanted - wanted.mean()
    shift = (shift - shift.mean()).clamp(skew.clamp(max=0) - skew.std(), skew.clamp(min=0) + skew.std())
    return shift.to(site.device).mul_(1 - 1 / site.round**1.5)


@contextmanager
def shifting(layer: nn.Module, shift: Tensor) -> Iterator[None]:
    """Add the shift to the layer's main output, along the axis of the classes."""

    def add(_: nn.Module, __: object, outputs: Any) -> Any:
        logits = main_tensor(outputs)
        if logits is None:
            return None
        if len(shift) == 2 and (logits.ndim == 1 or 1 in (logits.shape[1], logits.shape[-1])):
            along = shift[1] - shift[0]  # a binary classifier with one logit
        elif logits.shape[-1] == len(shift) and not isinstance(layer, nn.modules.conv._ConvNd):
            along = shift
        elif logits.shape[1:2] == shift.shape:
            along = shift.view(-1, *[1] * (logits.ndim - 2))
        else:
            return None
        shifted = logits + along.to(logits.dtype)
        return shifted if outputs is logits else with_tensor(outputs, logits, shifted)

    with layer.register_forward_hook(add):
        yield


def _is_table(outputs: Any) -> bool:
    return isinstance(outputs, Tensor) and outputs.ndim == 2


@torch.no_grad()
def logit_layer(site: Site) -> nn.Module | None:
    """Return the module whose output must be shifted for the task's loss to see shifted logits, if there is one."""
    model = site.model.eval()
    with generators_kept():
        batch = first_records(site, 2)
        step = run_step(site.task, model, batch)
        if runs_plainly(site.task) and not uses_models_loss(site.task, batch) and _is_table(step.outputs):
            return model
        logits = class_logits(site, batch)[0].float()
        shift = torch.linspace(-1, 1, logits.shape[1], device=logits.device)
        expected, widths = (logits + shift).log_softmax(1), (len(shift), 1 if len(shift) == 2 else None)
        layers = [each for each in model.modules() if isinstance(each, WEIGHT_LAYERS) and len(each.weight) in widths]
        for layer in [*reversed(layers), model]:
            with shifting(layer, shift):
                moved, loss = class_logits(site, batch)[0].float(), run_step(site.task, model, batch).loss
            # A model that computes its own loss has done so before its outputs are shifted.
            reaches_loss = layer is not model or not torch.equal(loss, step.loss)
            if reaches_loss and torch.allclose(moved.log_softmax(1), expected, rtol=0.02, atol=0.05):
                return layer
    return None
