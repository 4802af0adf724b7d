"""For trainers that choose training records themselves, outside the task's own epochs."""

from typing import Any

import torch
from torch import Tensor

from ...tasks.common.batching.batches import Batch, to_device
from ...tasks.common.batching.steps import batch_of, outputs_of
from .site import Site


def training_batch(site: Site, indices: Tensor) -> Batch:
    """Return these training records as one batch on the node's device."""
    return to_device(batch_of(site.task, site.data.train, indices), site.device)


def first_records(site: Site, count: int) -> Batch:
    """Return a batch of the first training records, with repeats if there are too few."""
    return training_batch(site, torch.arange(count) % len(site.data.train))


def draw_indices(site: Site, most: int, generator: torch.Generator) -> Tensor:
    """Return the indices of at most this many training records, drawn without replacement."""
    return torch.randperm(len(site.data.train), generator=generator)[:most]


@torch.no_grad()
def trial_outputs(site: Site) -> tuple[Any, Any]:
    """Return the outputs and targets of one or two training records, for a `check`."""
    return outputs_of(site.task, site.model.eval(), first_records(site, min(2, site.batch_size)))
