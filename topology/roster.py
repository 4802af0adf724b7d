"""Who is in a run, where they listen, and which graph holds from which round."""

import random
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from ..seeds import derive_seed
from .graph import Graph
from .shapes import build_shape, is_shape

ERAS_KEPT = 4
ALLOCATED = "the place that Slurm gives it"
"""Stands for an address that is known only once a job has begun."""


class DeploymentKind(StrEnum):
    """Who starts a run's daemons, and where. Each has a class in `node/deploy/`."""

    LOCAL = "local"
    BY_HAND = "by-hand"
    SSH = "ssh"
    SLURM = "slurm"


class Member(Struct, frozen=True, omit_defaults=True):
    name: str
    key: str
    """Its public CURVE key, in Z85."""
    address: str | None = None
    """The HOST:PORT at which the others reach it; none on `ipc`."""
    login: str | None = None
    """What to give to `ssh` to reach its host, if Covey started it that way."""


class Era(Struct, frozen=True):
    """A graph and the round from which it holds. The edges are spelled out, so that no host needs the file."""

    first_round: int
    source: str
    names: tuple[str, ...]
    edges: tuple[tuple[int, int], ...] | None
    """By position in `names`; none for the full graph."""

    @classmethod
    def of(cls, graph: Graph, source: str, first_round: int) -> "Era":
        if all(len(linked) == len(graph.names) - 1 for linked in graph.neighbours.values()):
            return cls(first_round, source, graph.names, None)
        position = {name: index for index, name in enumerate(graph.names)}
        return cls(first_round, source, graph.names, tuple((position[a], position[b]) for a, b in graph.edges))


@lru_cache(maxsize=ERAS_KEPT)
def _draw(era: Era, seed: int | None) -> Graph:
    if era.edges is None:
        return Graph.full(era.names)
    names = era.names if seed is None else random.Random(seed).sample(era.names, len(era.names))
    if seed is not None and is_shape(era.source):
        return build_shape(era.source, names, seed, redrawn=True)
    return Graph.from_edges(names, ((names[a], names[b]) for a, b in era.edges))


class Roster(Struct, frozen=True):
    """Only the operator can sign one. A node follows the highest version that it has seen."""

    run: str
    version: int
    operator: str
    """The operator's public CURVE key."""
    members: tuple[Member, ...]
    founders: tuple[str, ...]
    """The members at the start, among whom a single data set was split."""
    eras: tuple[Era, ...]
    deployment: DeploymentKind = DeploymentKind.LOCAL
    members_since: int = 0
    """The version that last changed the members."""
    added: tuple[str, ...] = ()
    """Those who joined after the start, in order, whether or not they have left. Format 1 did not record them."""
    has_own_data: bool = False
    """Whether the run was made for each node to bring its own data. Format 1 did not record it."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(member.name for member in self.members)

    @property
    def everyone(self) -> tuple[str, ...]:
        """All who ever were members, in the order in which they first joined. No node's index in it ever changes."""
        return tuple(dict.fromkeys((*self.founders, *self.added, *self.names)))

    def nodes_for(self, name: str) -> tuple[str, ...]:
        """Return the `setup.nodes` that a node trains with: `everyone` as of the time when it joined, or will join.

        Those who join later are left out, or a source that a task splits by their number would be partitioned anew.
        """
        everyone = tuple(dict.fromkeys((*self.everyone, name)))
        return everyone[: max(len(self.founders), everyone.index(name) + 1)]

    @property
    def remaining_founders(self) -> tuple[str, ...]:
        names = set(self.names)
        return tuple(name for name in self.founders if name in names)

    def member(self, name: str) -> Member:
        """Return the member of that name. Raises `ValueError` if there is none."""
        return self.members[self.names.index(name)]

    def voters(self, chosen: tuple[str, ...]) -> tuple[str, ...]:
        """Return those of the chosen that are members or, if none were chosen, all the members."""
        return tuple(name for name in self.names if name in chosen or not chosen)

    def graph(self, round: int, seed: int = 0, redraw_every: int = 0) -> Graph:
        """Return the graph of a round, with the nodes in new places every `redraw_every` rounds."""
        era = next((era for era in reversed(self.eras) if era.first_round <= round), self.eras[0])
        draw = (round - 1) // redraw_every if redraw_every else 0
        return _draw(era, derive_seed(seed, "graph", draw) if draw else None)

    def graphs_from(self, round: int) -> list[Graph]:
        """Return the graph of that round and those that follow it, as they are before any redrawing."""
        first = max((index for index, era in enumerate(self.eras) if era.first_round <= round), default=0)
        return [_draw(era, None) for era in self.eras[first:]]

    @property
    def newest_graph(self) -> Graph:
        return _draw(self.eras[-1], None)

    def amended(self, era: Era, members: tuple[Member, ...] | None = None) -> "Roster":
        """Return the next version, with a new graph and perhaps new members."""
        eras = (*(old for old in self.eras if old.first_round < era.first_round), era)[-ERAS_KEPT:]
        version, members = self.version + 1, members or self.members
        since = self.members_since if members == self.members else version
        added = tuple(dict.fromkeys((*self.everyone, *(member.name for member in members))))[len(self.founders) :]
        return replace(self, version=version, members=members, eras=eras, members_since=since, added=added)
