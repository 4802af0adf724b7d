"""An undirected graph of named nodes, and the weights for averaging over it.

Every command imports this file, so it uses the standard library alone.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..errors import InputError
from ..text import natural_key, printable

MAX_NODES = 1024
MAX_NAME_LENGTH = 64
TOO_MANY_NODES = f"there are more than {MAX_NODES} nodes; use at most that many"

Edge = tuple[str, str]


def check_name(name: str) -> str:
    """The name, if a node can have it."""
    if not name:
        raise InputError("a node's name is empty; give it one")
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"the name {quoted(name)} has {len(name)} characters; shorten it to {MAX_NAME_LENGTH}")
    if re.search(r"[\ud800-\udfff]", name):
        raise InputError(f"the name {quoted(name)} is not valid Unicode; type it again")
    return name


def quoted(text: str) -> str:
    """A user's text, fit for a one-line message."""
    return f"'{printable(text[:MAX_NAME_LENGTH])}{'...' if len(text) > MAX_NAME_LENGTH else ''}'"


def listed(names: Iterable[str], most: int = 5) -> str:
    """The first few names, for a message."""
    ordered = sorted(names, key=natural_key)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(map(quoted, ordered[:most])) + rest


@dataclass(frozen=True)
class Graph:
    names: tuple[str, ...]
    """In natural order, whatever order they were given in: a node's position decides its share of the data."""
    neighbours: Mapping[str, tuple[str, ...]] = field(hash=False)
    """Also in natural order. No node is its own neighbour."""
    notices: tuple[str, ...] = field(default=(), compare=False)
    """What the user should know of how its file was read."""

    @classmethod
    def from_edges(cls, names: Iterable[str], edges: Iterable[Iterable[str]]) -> "Graph":
        """The graph on these names. Repeated edges count once, and an edge from a node to itself not at all."""
        ordered = tuple(sorted(set(names), key=natural_key))
        position = {name: index for index, name in enumerate(ordered)}
        linked: list[set[int]] = [set() for _ in ordered]
        for one, other in edges:
            if one != other:
                linked[position[one]].add(position[other])
                linked[position[other]].add(position[one])
        return cls(ordered, {name: tuple(ordered[i] for i in sorted(linked[position[name]])) for name in ordered})

    @classmethod
    def full(cls, names: Iterable[str]) -> "Graph":
        ordered = tuple(sorted(names, key=natural_key))
        return cls(ordered, {name: ordered[:index] + ordered[index + 1 :] for index, name in enumerate(ordered)})

    @property
    def edges(self) -> list[Edge]:
        """Each edge once, in name order."""
        position = {name: index for index, name in enumerate(self.names)}
        return [(one, other) for one in self.names for other in self.neighbours[one] if position[one] < position[other]]

    def mixing(self, name: str) -> dict[str, float]:
        """The Metropolis-Hastings weights that a node gives to its neighbours and to itself."""
        degree = len(self.neighbours[name])
        even = 1 / (1 + degree)
        weights = {other: 1 / (1 + max(degree, len(self.neighbours[other]))) for other in self.neighbours[name]}
        # This is 1 - sum(weights), arranged so that no rounding sets it apart from the others on a regular graph.
        weights[name] = even + math.fsum(even - weight for weight in weights.values())
        return weights

    def without(self, name: str) -> "Graph":
        """The graph once a node has left. It may be disconnected."""
        names = (other for other in self.names if other != name)
        return Graph.from_edges(names, (edge for edge in self.edges if name not in edge))

    def components(self) -> list[set[str]]:
        """The groups of nodes that can reach each other, largest first. A connected graph has one."""
        groups, unseen = [], set(self.names)
        for start in self.names:
            if start in unseen:
                unseen.remove(start)
                group = [start]
                for name in group:
                    reached = unseen.intersection(self.neighbours[name]) if unseen else set()
                    unseen -= reached
                    group += reached
                groups.append(set(group))
        return sorted(groups, key=len, reverse=True)
