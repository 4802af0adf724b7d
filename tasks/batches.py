"""What can be done to a batch without knowing its form: it is any nest of tensors, lists and mappings."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils.data import TensorDataset, default_collate

from ..activity import note_step

Batch = Any
"""Only the task looks inside it. By default it is `(inputs, targets)`, or a mapping of the model's arguments."""

Samples = Any
"""A map-style torch `Dataset` with a length."""

LABELS = "labels"
"""The key of the targets in a batch that is a mapping."""


def take(samples: Samples, indices: Tensor) -> Batch:
    """Stack these samples into a batch, as a `DataLoader` does by default."""
    note_step()
    if isinstance(samples, TensorDataset):
        return [tensor.index_select(0, indices) for tensor in samples.tensors]
    rows = []
    for index in indices.tolist():
        rows.append(samples[index])
        note_step()  # or a large batch of slow samples would look like one very long step
    return default_collate(rows)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Return the batch with its tensors on the device. Batches are made on the CPU."""
    return batch if device.type == "cpu" else _pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)


def batch_length(batch: Batch) -> int:
    """Return the number of samples in a batch."""
    return next(len(leaf) for leaf in _pytree.tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim)


def targets_in(batch: Batch) -> Any:
    """Return the targets of a batch in one of the default forms, and None for any other."""
    if isinstance(batch, Mapping):
        return batch.get(LABELS)
    return batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None


def with_targets(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """Return a batch in one of the default forms, with each tensor of its targets changed."""
    targets = _pytree.tree_map_only(Tensor, change, targets_in(batch))
    return {**batch, LABELS: targets} if isinstance(batch, Mapping) else [batch[0], targets, *batch[2:]]
