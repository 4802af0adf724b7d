"""Which data is whose: each node has a source of its own, or one source is dealt among them all."""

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
    """Whether the first is still there, and the second is it, lies within it or holds it."""
    first, second = (Path(each).expanduser().resolve() for each in (trained_on, path))
    return first.exists() and (first.is_relative_to(second) or second.is_relative_to(first))


@dataclass(frozen=True)
class Dealer(Generic[Share]):
    """Called with a node, it gives that node's share. Each source is dealt once."""

    setup: Setup
    deal: Callable[[str, str, int, int], Sequence[Share]]
    """From a source, the split, a number of nodes and a seed to each node's share."""
    usual_split: str
    needs: str
    """What to tell a user who gave no data."""
    _shares: dict[str, Share] = field(default_factory=dict)

    def __call__(self, node: str) -> Share:
        setup = self.setup
        if setup.data == Setup.data:
            raise SettingError("data", f"{self.needs}, or 'sites/{NODE}'")
        if node not in self._shares:
            nodes = (node,) if NODE in setup.data else setup.nodes
            split, seed = (setup.split or self.usual_split).strip().lower(), derive_seed(setup.seed, *nodes, "parts")
            self._shares.update(zip(nodes, self.deal(setup.source(node), split, len(nodes), seed), strict=True))
        return self._shares[node]
