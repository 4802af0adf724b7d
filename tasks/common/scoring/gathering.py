"""Joins the outputs or targets of many batches into those of a whole part."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from ..batching.batches import IGNORED, move
from ..batching.nests import children, map_tensors, rebuild
from .padding import Padding, join_padded, other_sizes

CPU = torch.device("cpu")

Path = tuple[Any, ...]
"""The keys that lead to a tensor in a nest."""
PaddingOf = Callable[[Path, list[Tensor], int], Padding]
"""Chooses the padding of tensors that differ in size, given their place in the nest and the dimension of samples."""


def detached(nest: Any) -> Any:
    """Return the nest on the CPU, without its graph."""
    return nest.detach().cpu() if isinstance(nest, Tensor) else move(map_tensors(nest, Tensor.detach), CPU)


def output_padding(path: Path, tensors: list[Tensor], dim: int) -> Padding:
    """Return the padding of outputs: -100 for integers, and 0 for the rest."""
    return Padding(IGNORED if tensors[0].dtype.is_signed and not tensors[0].is_floating_point() else 0)


def _with_sample_dim(tensors: Sequence[Tensor], counts: Sequence[int]) -> tuple[list[Tensor], int]:
    """Return the batches' tensors, and the dimension along which they are joined."""
    ndim = max(tensor.ndim for tensor in tensors)
    whole = [tensor if tensor.ndim == ndim else tensor[None] for tensor in tensors]  # one sample, squeezed
    sample_dims = (dim for dim in range(min(2, ndim)) if [tensor.shape[dim] for tensor in whole] == list(counts))
    return whole, next(sample_dims, 0)


def is_ragged(tensors: Sequence[Tensor], counts: Sequence[int]) -> bool:
    """Return whether the batches' tensors must be padded to be joined."""
    tensors, dim = _with_sample_dim(tensors, counts)
    return len({other_sizes(tensor, dim) for tensor in tensors}) > 1


def _join_tensors(pieces: Sequence[Tensor], counts: Sequence[int], padding_of: PaddingOf, path: Path) -> Tensor:
    tensors, dim = _with_sample_dim(pieces, counts)
    if tensors[0].ndim == 0:  # a figure of each batch, such as an auxiliary loss, unless each batch is one sample
        values = torch.stack(tensors)
        return values if max(counts) == 1 else (values * torch.tensor(counts)).sum() / sum(counts)
    if len(tensors) == 1:
        return tensors[0]
    if is_ragged(tensors, counts):
        return join_padded(tensors, dim, padding_of(path, tensors, dim))
    return torch.cat(tensors, dim)


def has_item_per_sample(lists: Sequence[Any], counts: Sequence[int]) -> bool:
    """Whether these are lists such as a detector gives, and not the several outputs of one model."""
    if len({len(each) for each in lists}) > 1:
        return True
    if [len(each) for each in lists] != list(counts):
        return False
    return not all(isinstance(each[0], Tensor) and each[0].shape[:1] == (len(each),) for each in lists)


def gather(
    pieces: Sequence[Any], counts: Sequence[int], padding_of: PaddingOf = output_padding, path: Path = ()
) -> Any:
    """Return one nest of the form of each batch's, with all the samples. `counts` has each batch's number of them.

    Tensors of different sizes are padded as `padding_of` says. A list with an item for each sample becomes one long
    list, and any other object a list by batch.
    """
    first = pieces[0]
    if isinstance(first, PackedSequence):
        return pack_sequence([row for piece in pieces for row in unpack_sequence(piece)], enforce_sorted=False)
    if isinstance(first, Tensor):
        return _join_tensors(pieces, counts, padding_of, path)
    if type(first) in (list, tuple) and has_item_per_sample(pieces, counts):
        return [item for piece in pieces for item in piece]
    if (keys := children(first)) is None:
        return None if first is None else list(pieces)
    items = [children(piece) or {} for piece in pieces]
    columns = {key: [each[key] for each in items] for key in keys}
    return rebuild(first, {key: gather(column, counts, padding_of, (*path, key)) for key, column in columns.items()})
