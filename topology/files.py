"""Reads a graph from a file."""

from pathlib import Path

from ..errors import InputError
from .graph import Graph


def read_graph(path: Path) -> Graph:
    if not path.is_file():
        raise InputError(f"{path}: no such file or shape")
    edges = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if not line.startswith("#")]
    return Graph.from_edges((name for edge in edges for name in edge), edges)
