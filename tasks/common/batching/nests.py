"""Walks nests: tensors and other values inside any mix of mappings, lists, tuples and dataclasses.

torch's pytree takes unregistered mappings and dataclasses for leaves, and so would miss the tensors in them.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def children(nest: Any) -> dict[Any, Any] | None:
    """Return a container's items by key, position or field name, and None for a leaf."""
    if isinstance(nest, Tensor | PackedSequence):
        return None
    if isinstance(nest, Mapping):
        return dict(nest.items())
    if isinstance(nest, list | tuple):
        return dict(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return None


def rebuild(nest: Any, items: dict[Any, Any]) -> Any:
    """Return a container of the same type as `nest`, with these items."""
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))(items.values())
    if isinstance(nest, Mapping) and not isinstance(nest, MutableMapping):
        return items
    clone = copy.copy(nest)
    for key, value in items.items():
        if isinstance(clone, MutableMapping):
            clone[key] = value
        else:
            object.__setattr__(clone, key, value)  # the dataclass may be frozen
    return clone


def zip_nests(nests: Sequence[Any], join: Callable[[list[Any]], Any]) -> Any:
    """Return one nest of the form that these share. Each leaf is `join` of their leaves in that place."""
    if (first := children(nests[0])) is None:
        return join(list(nests))
    items = [children(nest) or {} for nest in nests]
    if any(each.keys() != first.keys() for each in items):
        return join(list(nests))
    return rebuild(nests[0], {key: zip_nests([each[key] for each in items], join) for key in first})


def map_leaves(nest: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of the nest with each leaf changed."""
    if (items := children(nest)) is None:
        return change(nest)
    return rebuild(nest, {key: map_leaves(item, change) for key, item in items.items()})


def map_tensors(nest: Any, change: Callable[[Tensor], Any]) -> Any:
    """Return a copy of the nest with each tensor changed."""
    return map_leaves(nest, lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf)


def leaves(nest: Any) -> Iterator[Any]:
    """Yield the values in a nest that are not containers."""
    if (items := children(nest)) is None:
        yield nest
    else:
        for item in items.values():
            yield from leaves(item)
