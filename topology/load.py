"""Turns what the user gave as a topology, a shape or a file, into a connected graph."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..text import printable
from .graph import MAX_NODES, Graph, check_name, listed
from .shapes import build_shape, is_shape

__all__ = ["DEFAULT_NODES", "is_shape", "load_graph"]

DEFAULT_NODES = 10


def load_graph(spec: str, nodes: int | Sequence[str] | None, seed: int) -> Graph:
    """The graph that `spec` names. `nodes`, a count or the names, fills a shape and must agree with a file."""
    if is_shape(spec):
        return build_shape(spec, _names(DEFAULT_NODES if nodes is None else nodes), seed)
    from .files import read_graph  # and networkx with it

    graph = read_graph(Path(spec))
    if isinstance(nodes, int):
        if nodes != len(graph.names):
            raise InputError(
                f"{printable(spec)}: it has {len(graph.names)} nodes ({listed(graph.names)}), but {nodes} were asked"
                " for; leave out --nodes, or make the two agree"
            )
    elif nodes is not None:
        wanted, found = set(_names(nodes)), set(graph.names)
        faults = [f"lacks {listed(wanted - found)}"] if wanted - found else []
        faults += [f"has the extra {listed(found - wanted)}"] if found - wanted else []
        if faults:
            raise InputError(f"{printable(spec)}: it {' and '.join(faults)}; name exactly the run's nodes in it")
    return graph


def _names(nodes: int | Sequence[str]) -> list[str]:
    count = nodes if isinstance(nodes, int) else len(nodes)
    if not 1 <= count <= MAX_NODES:
        raise InputError(f"{count} nodes were asked for; give from 1 to {MAX_NODES}")
    if isinstance(nodes, int):
        return [str(index) for index in range(count)]
    if repeated := [name for name, times in Counter(map(check_name, nodes)).items() if times > 1]:
        raise InputError(f"more than one node is named {listed(repeated)}; give each its own name")
    return list(nodes)
