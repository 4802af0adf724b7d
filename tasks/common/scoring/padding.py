"""Pads tensors to one size, and finds out how a task's collation does so."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Padding(NamedTuple):
    value: float
    at_start: bool = False


def other_sizes(tensor: Tensor, dim: int) -> torch.Size:
    """Return the tensor's shape without `dim`."""
    return tensor.shape[:dim] + tensor.shape[dim + 1 :]


def join_padded(tensors: Sequence[Tensor], dim: int, padding: Padding) -> Tensor:
    """Return the tensors joined along `dim`, and padded to one size in every other dimension."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        gaps = [0 if axis == dim else most - tensor.shape[axis] for axis, most in enumerate(largest)]
        ends = [end for gap in reversed(gaps) for end in ((gap, 0) if padding.at_start else (0, gap))]
        padded.append(nn.functional.pad(tensor, ends, value=padding.value) if any(gaps) else tensor)
    return torch.cat(padded, dim)


def _added_value(joined: Tensor, pieces: Sequence[Tensor]) -> float | None:
    """Return the one value that `joined` holds more often than the pieces together, or None."""
    after, before = joined.flatten(), torch.cat([piece.flatten() for piece in pieces])
    if after.isnan().sum() > before.isnan().sum():
        return math.nan
    after, before = after[~after.isnan()], before[~before.isnan()]
    values, places = torch.cat([after, before]).unique(return_inverse=True)
    has, had = (part.bincount(minlength=len(values)) for part in places.tensor_split([len(after)]))
    return values[has > had].item() if int((has > had).sum()) == 1 else None


def have_same_rows(first: Tensor, second: Tensor, dim: int) -> bool:
    """Return whether two tensors are equal but for their order along `dim`, as a collate function may sort."""

    def rows(tensor: Tensor) -> list[bytes]:
        tensor = tensor.masked_fill(tensor.isnan(), math.nan) if tensor.is_floating_point() else tensor
        return sorted(row.flatten().contiguous().view(torch.uint8).numpy().tobytes() for row in tensor.unbind(dim))

    return (first.shape, first.dtype) == (second.shape, second.dtype) and rows(first) == rows(second)


def exact_padding(joined: Tensor, pieces: Sequence[Tensor], dim: int) -> Padding | None:
    """Return the padding that makes `joined` of the pieces, or None if no constant at either end does."""
    if (value := _added_value(joined, pieces)) is None:
        return None
    candidates = Padding(value), Padding(value, at_start=True)
    return next((each for each in candidates if have_same_rows(join_padded(pieces, dim, each), joined, dim)), None)


def constant_margin(joined: Tensor, pieces: Sequence[Tensor], dim: int) -> Padding | None:
    """Return the constant that `joined` has wherever the pieces do not reach, whatever it has elsewhere, or None."""
    blanks = [torch.zeros_like(piece, dtype=torch.bool) for piece in pieces]
    for at_start in (False, True):
        is_margin = join_padded(blanks, dim, Padding(True, at_start))
        if is_margin.shape == joined.shape:
            margin = joined[is_margin]
            if margin.isnan().all() or (margin == margin[0]).all():
                return Padding(margin[0].item(), at_start)
    return None
