"""Divides a node's samples into its training, validation and test parts."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from .copies import Array, columns_of, find_copies, hash_rows, parts_in_order

FORMAT_1 = "format_1"
"""Marks an encoding that was migrated from format 1. Its run must get the rows and the parts that it had then."""


def _as_array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _originals(samples: Any) -> Array | None:
    """Other datasets are not searched: reading them whole may take hours, and they may augment at random."""
    if not isinstance(samples, TensorDataset) or not len(samples):
        return None
    if any(tensor.layout != torch.strided for tensor in samples.tensors):
        return None
    inputs, targets = _as_array(samples.tensors[0]), _as_array(samples.tensors[:2][-1])
    return find_copies(hash_rows(inputs), columns_of(inputs), hash_rows(targets))


def divide_rows(samples: Any, seed: int, copies_apart: bool) -> tuple[Tensor, ...]:
    """The indices of the three parts of a dataset, as 70, 10 and 20% of it, with copies of a row in one part."""
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
    if not copies_apart and (originals := _originals(samples)) is not None:
        rows = order.numpy()
        parts = parts_in_order(originals, rows[originals[rows] == rows])[rows]
        train, validation, test = (torch.from_numpy(rows[parts == part]) for part in range(3))
        if len(train) > 1 and len(test):
            return train, validation, test
    return order.tensor_split([len(order) * 7 // 10, len(order) * 8 // 10])
