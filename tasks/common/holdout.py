"""Divides a node's samples into its training, validation and test parts."""

from collections.abc import Iterator, Mapping
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from .batching.batches import LABELS, Samples
from .batching.nests import children
from .copies import MOST_CHANCE_COLUMNS, Array, columns_of, find_copies, hash_rows, parts_in_order

FORMAT_1 = "format_1"
"""Marks an encoding that was migrated from format 1. Its run must get the rows and the parts that it had then."""

TARGET_KEYS = (LABELS, "label")
LARGEST_STORED_ROW = 2**16
"""In bytes. A Hugging Face dataset with larger rows decodes images or sound, which is too slow to do for all rows."""


class _OpaqueError(Exception):
    """A sample holds an object whose contents cannot be compared."""


def _as_array(tensor: Tensor) -> Array:
    if tensor.layout != torch.strided:
        raise _OpaqueError
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _arrays_in(value: Any) -> Iterator[Array]:
    """Yield all the contents of a sample as flat arrays. Text comes as an array of strings."""
    is_numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
    if isinstance(value, Tensor):
        yield _as_array(value).ravel()
    elif isinstance(value, str | bytes | PurePath | None):
        yield np.array([str(value)])
    elif is_numbers or isinstance(value, np.ndarray | np.generic | Number):
        if (array := np.asarray(value)).dtype.hasobject:
            raise _OpaqueError
        yield array.ravel()
    elif (items := children(value)) is not None:
        for item in items.values():
            yield from _arrays_in(item)
    else:
        raise _OpaqueError


def _digest(arrays: list[Array]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(array.size.to_bytes(8) + array.tobytes() for array in arrays))


def _inputs_and_target(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        inputs = {key: value for key, value in sample.items() if key not in TARGET_KEYS}
        return inputs, [sample.get(key) for key in TARGET_KEYS]
    if isinstance(sample, tuple | list) and len(sample) == 2:
        return sample[0], sample[1]
    return sample, None


def _is_cheap_to_read(samples: Samples) -> bool:
    """Other datasets are not searched for copies: reading them whole may take hours, and they may augment at random."""
    if isinstance(samples, Subset):
        return _is_cheap_to_read(samples.dataset)
    if hasattr(samples, "column_names") and getattr(samples, "format", {}).get("type") != "custom":
        return sum(array.nbytes for array in _arrays_in(samples[0])) <= LARGEST_STORED_ROW
    return isinstance(samples, list | tuple | TensorDataset)


def _copies_among_samples(samples: Samples) -> Array | None:
    keys, labels = np.zeros((2, len(samples)), np.uint64)
    table: list[Array] | None = []  # only rows of a few numbers can be equal by chance
    for index in range(len(samples)):
        inputs, target = (list(_arrays_in(part)) for part in _inputs_and_target(samples[index]))
        keys[index], labels[index] = _digest(inputs), _digest(target)
        if table is not None:
            width = sum(array.size for array in inputs)
            is_row = 0 < width <= MOST_CHANCE_COLUMNS and all(array.dtype.kind in "biuf" for array in inputs)
            if is_row and (not table or width == len(table[0])):
                table.append(np.concatenate(inputs))
            else:
                table = None
    return find_copies(keys, columns_of(np.stack(table)) if table else None, labels)


def _first_copies(samples: Samples) -> Array | None:
    """Return the index of each sample's first copy, or None if there are no copies or they cannot be looked for."""
    try:
        if not len(samples) or not _is_cheap_to_read(samples):
            return None
        if not isinstance(samples, TensorDataset):
            return _copies_among_samples(samples)
        inputs, targets = _as_array(samples.tensors[0]), _as_array(samples.tensors[:2][-1])
    except _OpaqueError:
        return None
    return find_copies(hash_rows(inputs), columns_of(inputs), hash_rows(targets))


def divide_rows(samples: Samples, seed: int, copies_apart: bool) -> tuple[Tensor, ...]:
    """Return the indices of a dataset's three parts, as 70, 10 and 20% of it, with copies of a sample in one part."""
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
    if not copies_apart and (originals := _first_copies(samples)) is not None:
        rows = order.numpy()
        parts = parts_in_order(originals, rows[originals[rows] == rows])[rows]
        train, validation, test = (torch.from_numpy(rows[parts == part]) for part in range(3))
        if len(train) > 1 and len(test):
            return train, validation, test
    return order.tensor_split([len(order) * 7 // 10, len(order) * 8 // 10])
