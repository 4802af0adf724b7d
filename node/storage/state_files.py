"""Writes and reads any nested state without pickle.

A state file is a safetensors file. The structure around its tensors is JSON in the header, beside a checksum of both.
Every JSON object in that structure is a tag that names a type, as dicts are stored as lists of pairs.
"""

import base64
import ctypes
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from ...errors import CoveyError
from .tensor_files import open_tensors, write_tensors

FORMAT = 2
"""Format 1 has bytes in base64."""


def _as_tensor(data: bytes | bytearray | memoryview) -> Tensor:
    """View the bytes without copying them. `torch.frombuffer` would warn of read-only ones."""
    array = np.frombuffer(data, np.uint8)
    if not array.size:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer((ctypes.c_uint8 * array.size).from_address(array.ctypes.data), dtype=torch.uint8)


class _Packer:
    """Turns nested values into JSON and a table of tensors, which is valid for as long as those values live."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[tuple[int, int], str] = {}

    def _store(self, tensor: Tensor) -> str:
        key = f"tensor-{len(self.tensors)}"
        self.tensors[key] = tensor
        return key

    def _store_bytes(self, data: bytes | bytearray | memoryview) -> str:
        """Store each piece of memory once, as one buffer of weights is often in several roles."""
        tensor = _as_tensor(data)
        if (place := (tensor.data_ptr(), len(tensor))) not in self._keys:
            self._keys[place] = self._store(tensor)
        return self._keys[place]

    def pack(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.pack(item) for item in value]
            case tuple():
                return {"tuple": self.pack(list(value))}
            case dict():
                return {"map": [[self.pack(key), self.pack(item)] for key, item in value.items()]}
            case bytes() | bytearray():
                return {"binary": self._store_bytes(value), "mutable": isinstance(value, bytearray)}
            case memoryview():
                return {"buffer": self._store_bytes(value)}
            case Tensor():
                tensor = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
                return {"tensor": self._store(tensor), "cuda": value.is_cuda}
        raise CoveyError(f"a checkpoint cannot hold a {type(value).__name__}; keep only tensors and JSON values")


class _Unpacker:
    def __init__(self, tensors: dict[str, Tensor], device: str, allocate: Callable[[int], memoryview]) -> None:
        self._tensors, self._device, self._allocate = tensors, device, allocate
        self._buffers: dict[str, memoryview] = {}

    def _buffer(self, key: str) -> memoryview:
        if key not in self._buffers:
            self._buffers[key] = self._allocate(len(self._tensors[key]))
            _as_tensor(self._buffers[key]).copy_(self._tensors[key])
        return self._buffers[key]

    def __call__(self, tagged: dict[str, Any]) -> Any:
        match tagged:
            case {"tuple": items}:
                return tuple(items)
            case {"map": pairs}:
                return dict(pairs)
            case {"binary": key, "mutable": mutable}:
                return (bytearray if mutable else bytes)(self._tensors[key].numpy().data)
            case {"tensor": key, "cuda": cuda}:
                return self._tensors[key].to(self._device if cuda else "cpu", copy=True)
            case {"buffer": key} | {"weights": key}:  # the second is format 1's
                return self._buffer(key)
            case {"bytes": text}:  # format 1
                return base64.b64decode(text)
        raise ValueError(f"it has an entry of an unknown kind: {sorted(tagged)}")


def _checksum(structure: str, tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128(structure.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key}{tensor.dtype}{tensor.shape}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def new_buffer(size: int) -> memoryview:
    """Return a writable buffer of this many bytes, with stale contents."""
    return np.empty(size, np.uint8).data


def write_state(path: Path, state: Any) -> None:
    """Replace the file atomically with a nest of lists, tuples, dicts, JSON values, tensors and bytes-like values.

    Raises a `CoveyError` if the state holds anything else, or if the file cannot be written.
    """
    packer = _Packer()
    structure = json.dumps(packer.pack(state))
    header = {"format": FORMAT, "structure": structure, "checksum": _checksum(structure, packer.tensors)}
    write_tensors(path, packer.tensors, header)


def read_state(path: Path, device: str = "cpu", allocate: Callable[[int], memoryview] = new_buffer) -> Any:
    """Return what `write_state` wrote. A damaged or missing file raises one of `saved_models.DAMAGE`.

    Tensors that were on a GPU go to `device`. Each memoryview is read into a buffer that `allocate` makes.
    """
    with open_tensors(path, FORMAT) as (header, tensors):
        if _checksum(header["structure"], tensors) != header["checksum"]:
            raise ValueError("its checksum does not match")
        return json.loads(header["structure"], object_hook=_Unpacker(tensors, device, allocate))
