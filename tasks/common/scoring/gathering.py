"""Joins the outputs or targets of many batches into those of a whole part."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ..batching.batches import IGNORED, move
from ..batching.nests import children, map_tensors, rebuild

CPU = torch.device("cpu")


def detached(nest: Any) -> Any:
    """Return the nest on the CPU, without its graph."""
    return nest.detach().cpu() if isinstance(nest, Tensor) else move(map_tensors(nest, Tensor.detach), CPU)


def _padding_of(tensor: Tensor) -> int:
    return IGNORED if tensor.dtype.is_signed and not tensor.is_floating_point() else 0


def _padded(tensors: list[Tensor], dim: int, padding: float | None) -> list[Tensor]:
    """Return the tensors, padded at their ends to one size in every dimension but `dim`."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded, value = [], _padding_of(tensors[0]) if padding is None else padding
    for tensor in tensors:
        gaps = [0 if axis == dim else most - tensor.shape[axis] for axis, most in enumerate(largest)]
        ends = [end for gap in reversed(gaps) for end in (0, gap)]
        padded.append(nn.functional.pad(tensor, ends, value=value) if any(gaps) else tensor)
    return padded


def _join_tensors(tensors: list[Tensor], counts: Sequence[int], padding: float | None) -> Tensor:
    ndim = max(tensor.ndim for tensor in tensors)
    if ndim == 0:  # a figure of each batch, such as an auxiliary loss, unless each batch is one sample
        values = torch.stack(tensors)
        return values if max(counts) == 1 else (values * torch.tensor(counts)).sum() / sum(counts)
    tensors = [tensor if tensor.ndim == ndim else tensor[None] for tensor in tensors]  # one sample, squeezed
    sample_dims = (dim for dim in range(min(2, ndim)) if [tensor.shape[dim] for tensor in tensors] == list(counts))
    dim = next(sample_dims, 0)
    return torch.cat(_padded(tensors, dim, padding), dim) if len(tensors) > 1 else tensors[0]


def has_item_per_sample(lists: Sequence[Any], counts: Sequence[int]) -> bool:
    """Whether these are lists such as a detector gives, and not the several outputs of one model."""
    if len({len(each) for each in lists}) > 1:
        return True
    if [len(each) for each in lists] != list(counts):
        return False
    return not all(isinstance(each[0], Tensor) and each[0].shape[:1] == (len(each),) for each in lists)


def added_value(joined: Tensor, pieces: Sequence[Tensor]) -> float | None:
    """Return the one value that `joined` holds more often than the pieces together, which is its padding, or None."""
    values, places = torch.cat([tensor.flatten() for tensor in (joined, *pieces)]).unique(return_inverse=True)
    has, had = (part.bincount(minlength=len(values)) for part in places.tensor_split([joined.numel()]))
    return values[has > had].item() if int((has > had).sum()) == 1 else None


def gather(pieces: Sequence[Any], counts: Sequence[int], padding: float | None = None) -> Any:
    """Return one nest of the form of each batch's, with all the samples. `counts` has each batch's number of them.

    Tensors of different sizes are padded at the end: a lone tensor with `padding` if that is given, and otherwise
    integers with -100 and the rest with 0. A list with an item for each sample becomes one long list, a
    `PackedSequence` a padded tensor, and any other object a list by batch.
    """
    first = pieces[0]
    if isinstance(first, PackedSequence):
        return gather([pad_packed_sequence(each, True, _padding_of(each.data))[0] for each in pieces], counts)
    if isinstance(first, Tensor):
        return _join_tensors(list(pieces), counts, padding)
    if type(first) in (list, tuple) and has_item_per_sample(pieces, counts):
        return [item for piece in pieces for item in piece]
    if (keys := children(first)) is None:
        return None if first is None else list(pieces)
    items = [children(piece) or {} for piece in pieces]
    return rebuild(first, {key: gather([each[key] for each in items], counts) for key in keys})
