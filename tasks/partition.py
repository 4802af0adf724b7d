"""Divides a node's samples into its training, validation and test parts."""

from typing import Any

import torch
from torch import Tensor

COPIES_APART = "copies_apart"
"""The key in the encoding of a run whose rows were divided without regard to copies, and must be so again."""


def divide_rows(samples: Any, seed: int, copies_apart: bool) -> tuple[Tensor, ...]:
    """The indices of the three parts of a dataset, as 70, 10 and 20% of it."""
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
    return order.tensor_split([len(order) * 7 // 10, len(order) * 8 // 10])
