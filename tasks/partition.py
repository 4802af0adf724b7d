"""Assigns data to nodes: each has a source of its own, or one source is partitioned among them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from ..seeds import derive_seed
from ..settings import SettingError
from .base import NODE, Setup

Share = TypeVar("Share")

NOT_HELD_OUT = "overlaps the data that the run was trained on, so these are not held-out scores"


def overlap(trained_on: str, path: str) -> bool:
    """Return whether the training data still exists, and `path` is that data, lies within it or contains it."""
    first, second = (Path(each).expanduser().resolve() for each in (trained_on, path))
    return first.exists() and (first.is_relative_to(second) or second.is_relative_to(first))


@dataclass(frozen=True)
class Partitioner(Generic[Share]):
    """Returns a node's share of the data when it is called with the node's name. Each source is partitioned once."""

    setup: Setup
    partition: Callable[[str, str, int, int], Sequence[Share]]
    """Takes a source, the split, a number of nodes and a seed, and returns each node's share."""
    default_split: str
    no_data_message: str
    """What to tell a user who gave no data."""
    _shares: dict[str, Share] = field(default_factory=dict)

    def __call__(self, node: str) -> Share:
        setup = self.setup
        if setup.data == Setup.data:
            raise SettingError("data", f"{self.no_data_message}, or 'sites/{NODE}'")
        if node not in self._shares:
            nodes = (node,) if NODE in setup.data else setup.nodes
            split, seed = (setup.split or self.default_split).strip().lower(), derive_seed(setup.seed, *nodes, "parts")
            self._shares.update(zip(nodes, self.partition(setup.source(node), split, len(nodes), seed), strict=True))
        return self._shares[node]
