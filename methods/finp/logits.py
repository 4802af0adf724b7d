"""A classifier's logits on its training records, in the mode that FinP's second derivatives need."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...settings import SettingError
from ...tasks.common.batching.batches import Batch, to_device
from ...tasks.common.batching.steps import class_logits_of, outputs_of, scoring_batches
from ..base import Site
from ..common.layers import full_precision


@contextmanager
def twice_differentiable(site: Site) -> Iterator[None]:
    """Use evaluation mode and no autocast, and avoid the fused kernels that have no second derivative."""
    was_training = site.model.training
    site.model.eval()
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False), full_precision(site.device):
        yield
    site.model.train(was_training)


def class_logits(site: Site, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return a row of logits and a class for each prediction. Raises `SettingError` if the task gives none."""
    task = site.task
    pair = class_logits_of(task, *outputs_of(task, site.model, batch)) if task.classifies else None
    if pair is None:
        raise SettingError(
            "method", "finp is for classifiers with one true class for each prediction, and this is not one; use fedavg"
        )
    return pair


@torch.no_grad()
def logits_over(site: Site, indices: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return `class_logits` for these training records, or for all, on the CPU."""
    batches = scoring_batches(site.task, site.model.eval(), site.data.train, indices)
    logits, classes = zip(*(class_logits(site, to_device(batch, site.device)) for batch in batches), strict=True)
    return torch.cat(logits).cpu(), torch.cat(classes).cpu()
