"""An outcome's `carried` state as JSON and raw tensor bytes. Nothing is pickled, and reading copies no tensor.

In the JSON each tensor is an object that gives its dtype and shape. The tensors' bytes follow one another in the order
of the JSON, each padded to the alignment.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import torch
from torch import Tensor

from ...methods.common.tensors.weights import ALIGNMENT, widen
from ...protocol.wire import Malformed
from ...tasks.base import Json
from ..storage.state_files import view_bytes
from .metadata import as_json, from_json

TENSOR = "\0tensor"
"""The only key of an object that stands for a tensor."""
BYTES_AT_ONCE = 1 << 24
"""A copy holds the GIL, so a longer one would delay the daemon's heartbeats."""
DTYPES = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.q", "torch.float4"))
}
"""All but the quantised and the packed ones, whose bytes alone do not give their values."""


def encode_carried(carried: Json) -> tuple[str, Iterator[memoryview] | None]:
    """Return the JSON, and the tensors' bytes if there are tensors. Raises `UnsendableError` for any other value."""
    tensors: list[Tensor] = []

    def describe(value: object) -> Json:
        if not isinstance(value, Tensor):
            raise TypeError(f"it holds a {type(value).__name__}")
        if str(value.dtype) not in DTYPES or value.is_meta or value.is_nested:
            raise TypeError("it holds a quantised, nested or meta tensor")
        tensors.append(value)
        return {TENSOR: [str(value.dtype), list(value.shape)]}

    text = as_json(carried, "carried", describe)
    return text, _bytes_of(tensors) if tensors else None


def _bytes_of(tensors: Iterable[Tensor]) -> Iterator[memoryview]:
    for tensor in filter(Tensor.numel, tensors):
        dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
        raw = dense.as_strided([dense.numel()], [1]).view(torch.uint8)  # a dimension of one may have any stride
        yield from (piece.numpy().data for piece in raw.split(BYTES_AT_ONCE))
        yield memoryview(bytes(-len(raw) % ALIGNMENT))


def _is_finite(flat: Tensor) -> bool:
    if not (flat.is_floating_point() or flat.is_complex()):
        return True
    pieces = map(widen, flat.view(flat.dtype.to_real()).split(BYTES_AT_ONCE))
    return all(math.isfinite(piece.sum()) or piece.isfinite().all() for piece in pieces)  # a sum is faster


def decode_carried(text: str, data: memoryview) -> Json:
    """Return the state, with tensors that are views of `data` and so must not be changed.

    Raises `Malformed` with the reason if the two do not fit together, or if a tensor is not finite.
    """
    position = 0

    def rebuild(entry: Json) -> Json | Tensor:
        nonlocal position
        if TENSOR not in entry:
            return entry
        name, shape = msgspec.convert(entry[TENSOR], tuple[str, list[int]])
        if name not in DTYPES or min(shape, default=0) < 0:
            raise ValueError("no tensor has this dtype and shape")
        if not (size := torch.empty(shape, dtype=DTYPES[name], device="meta").nbytes):
            return torch.empty(shape, dtype=DTYPES[name])
        if position + size > len(data):
            raise ValueError("a tensor's bytes are missing")
        flat = view_bytes(data[position : position + size], DTYPES[name])
        position += size + -size % ALIGNMENT
        if not _is_finite(flat):
            raise Malformed("a tensor in its carried state is not finite")
        return flat.view(shape)

    carried = from_json(text, rebuild)
    if position != len(data):
        raise Malformed("its carried state has bytes that belong to no tensor")
    return carried


def copy_structure(value: Any) -> Any:
    """Copy the dicts and lists of a carried state, and share its tensors."""
    if isinstance(value, dict):
        return {key: copy_structure(item) for key, item in value.items()}
    return [copy_structure(item) for item in value] if isinstance(value, list) else value
