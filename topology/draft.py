"""Collects the nodes and edges that a file states, and applies the rules that hold for every format."""

import math

from ..errors import InputError
from .graph import MAX_NODES, Edge, Graph, check_name, listed, quoted

TOO_MANY_NODES = f"there are more than {MAX_NODES} nodes; use at most that many"


class Draft:
    """A `place` is where in the file something stands, such as "line 3"."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}
        """Where each node first appears."""
        self._edges: list[Edge] = []
        self._arrows: dict[Edge, str] = {}

    def add_node(self, name: str, place: str) -> None:
        if name in self.places:
            return
        if len(self.places) == MAX_NODES:
            raise InputError(f"{place}: {TOO_MANY_NODES}")
        try:
            self.places[check_name(name)] = place
        except InputError as error:
            raise InputError(f"{place}: {error}") from None

    def declare_node(self, name: str, place: str) -> None:
        """For formats that list each node once, apart from the edges."""
        if name in self.places:
            raise InputError(f"{place}: {quoted(name)} is already a node ({self.places[name]}); give each its own name")
        self.add_node(name, place)

    def add_edge(self, one: str, other: str, place: str, weight: object = None, directed: bool = False) -> None:
        for name in (one, other):
            if name not in self.places:
                raise InputError(f"{place}: {quoted(name)} is not among the nodes; add it there, or correct the edge")
        if weight is not None and weight != "":
            _check_weight(str(weight), place)
        self._edges.append((one, other))
        if directed:
            self._arrows.setdefault((one, other), place)

    def finish(self, hint: str = "") -> Graph:
        """The graph, if it is sound. `hint` is a further fix to offer when it is disconnected."""
        if not self.places:
            raise InputError("it holds no nodes; list the graph's edges in it")
        for (one, other), place in self._arrows.items():
            if (other, one) not in self._arrows:
                raise InputError(
                    f"{place}: the edge from {quoted(one)} to {quoted(other)} runs one way, but neighbours exchange"
                    " models both ways; mark the graph as undirected, or add the edge back"
                )
        graph = Graph.from_edges(self.places, self._edges)
        largest, *others = graph.components()
        if others:
            place = next(place for name, place in self.places.items() if name in others[-1])
            raise InputError(
                f"{place}: the graph is disconnected, with no path from {listed(others[-1])} to {listed(largest)};"
                f" add an edge between them{hint}"
            )
        return graph


def number(text: str) -> float | None:
    """The value of a number written with a decimal point or comma; None for other text."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def _check_weight(text: str, place: str) -> None:
    weight = number(text)
    if weight == 0:  # some programs mean "no edge" by it, and others an edge that costs nothing
        raise InputError(f"{place}: a weight of 0 may or may not mean an edge; delete the edge, or give it weight 1")
    if weight is None or not 0 < weight < math.inf:
        raise InputError(f"{place}: the weight {quoted(text)} is not a positive number like 2.5; correct or remove it")
