"""What can be done to a batch without knowing its form: it is any nest of tensors, lists and mappings."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import TensorDataset, default_collate

from ....activity import note_step
from ....errors import InputError
from .nests import children, map_leaves, map_tensors, rebuild, zip_nests

Batch = Any
"""Only the task looks inside it. By default it is `(inputs, targets)`, or a mapping of the model's arguments."""

Samples = Any
"""A map-style torch `Dataset` with a length, or a list."""

LABELS = "labels"
"""The key of the targets in a batch that is a mapping."""

IGNORED = -100
"""The target that torch's losses ignore by default."""


class StackingError(InputError):
    """Samples cannot be stacked into a batch."""


def load_samples(samples: Samples, indices: Tensor) -> list[Any]:
    """Return the samples at these indices as a list."""
    rows = []
    for index in indices.tolist():
        rows.append(samples[index])
        note_step()  # or a large batch of slow samples would look like one very long step
    return rows


def _lists_as_tensors(row: Mapping[Any, Any]) -> Any:
    """Tokenisers give lists of numbers, which `default_collate` would turn into one tensor for each position."""
    lists = {key: value for key, value in row.items() if isinstance(value, list) and value}
    tensors = {key: torch.tensor(value) for key, value in lists.items() if isinstance(value[0], int | float)}
    return rebuild(row, {**row, **tensors}) if tensors else row


def stack_samples(rows: list[Any]) -> Batch:
    """Stack samples into a batch, as a `DataLoader` does by default. Raises a StackingError if they do not fit."""
    try:
        rows = [_lists_as_tensors(row) for row in rows] if isinstance(rows[0], Mapping) else rows
        try:
            return default_collate(rows)
        except TypeError:  # it does not know dataclasses
            return zip_nests(rows, default_collate)
    except (TypeError, RuntimeError, KeyError, ValueError) as error:
        raise StackingError(
            f"the samples cannot be stacked into a batch ({type(error).__name__}: {error}); "
            "give the task a method collate(self, samples) that makes one batch of a list of samples, by padding say"
        ) from error


def take(samples: Samples, indices: Tensor) -> Batch:
    """Stack the samples at these indices into a batch, without asking the task."""
    note_step()
    if isinstance(samples, TensorDataset):
        return [tensor.index_select(0, indices) for tensor in samples.tensors]
    return stack_samples(load_samples(samples, indices))


def move(nest: Any, device: torch.device) -> Any:
    """Return the nest with its tensors, and any other object that has a method `to`, on the device."""
    return map_leaves(nest, lambda leaf: leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Return the batch on the device. Batches are made on the CPU."""
    return batch if device.type == "cpu" else move(batch, device)


def _length_votes(column: Any) -> Iterator[tuple[int, float]]:
    """Yield the numbers of samples that a part of a batch may hold, each with a weight."""
    if isinstance(column, PackedSequence):
        yield int(column.batch_sizes[0]), 10
    elif isinstance(graphs := getattr(column, "num_graphs", None), int):  # as PyTorch Geometric counts a batch
        yield graphs, 10
    elif (items := children(column)) is None:
        yield from zip(getattr(column, "shape", ()), (1, 0.6), strict=False)  # time may come first
    elif isinstance(column, list | tuple) and not hasattr(column, "_fields"):
        # It holds either one item for each sample, or several tensors that each have a row for every sample.
        lengths = {len(item) if isinstance(item, Tensor) and item.ndim else None for item in column}
        if len(lengths) == 1 and (length := lengths.pop()) is not None:
            yield length, 1
        yield len(column), 1
    else:
        for item in items.values():
            yield from _length_votes(item)


def batch_length(batch: Batch) -> int:
    """Return the number of samples in a batch: that of its targets, or else the size that most of its parts share.

    A batch does not say which dimension counts samples, so use the number of indices wherever that is known.
    """
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2
    targets = batch[1] if is_pair else batch.get(LABELS) if isinstance(batch, Mapping) else None
    if isinstance(targets, Tensor) and targets.ndim:
        inputs = batch[0] if is_pair else None
        if isinstance(inputs, Tensor) and inputs.shape[:1] == targets.shape[:1]:
            return targets.shape[0]
        if targets.ndim == 1 and not isinstance(inputs, PackedSequence):
            return targets.shape[0]
    votes: Counter[int] = Counter()
    has_columns = isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence)
    if has_columns and len(batch) > 2 and all(isinstance(item, Mapping) for item in batch):
        return len(batch)
    for column in batch if has_columns else [batch]:
        for length, weight in _length_votes(column):
            votes[length] += weight  # type: ignore[assignment]
    if votes:
        return votes.most_common(1)[0][0]
    return len(batch) if hasattr(batch, "__len__") else _length_of_object(batch)


def _length_of_object(batch: object) -> int:
    attributes = getattr(batch, "__dict__", None)
    return batch_length(attributes) if attributes else 1


def targets_in(batch: Batch) -> Any:
    """Return the targets of a batch in one of the default forms, and None for any other."""
    if isinstance(batch, Mapping):
        return batch.get(LABELS)
    return batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None


def with_targets(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """Return a batch in one of the default forms, with each tensor of its targets changed."""
    items = children(batch) or {}
    key = LABELS if isinstance(batch, Mapping) else list(items)[1]
    return rebuild(batch, items | {key: map_tensors(items[key], change)})
