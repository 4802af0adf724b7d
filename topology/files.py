"""Opens a graph file, hands it to the reader for its format, and applies the rules that hold for every format."""

import re
from dataclasses import replace
from pathlib import Path

import networkx as nx

from ..errors import InputError
from ..tabular.decoding import decode, format_suffix, read_blocks
from ..tabular.delimited import as_number
from ..text import printable
from .documents import read_gml, read_graphml, read_node_link
from .graph import MAX_NODES, TOO_MANY_NODES, Graph, check_name, listed, quoted
from .lists import read_list
from .shapes import SHAPES

MAX_FILE_MIB = 32

_FOREIGN_SUFFIX = re.compile(r"\.(dot|gv|gexf|mtx|net|np[yz]|ods|toml|xlsx?|ya?ml)")


def read_graph(path: Path) -> Graph:
    """Return the connected graph in a file. Its suffix gives the format or, failing that, its first lines do."""
    name, notices = printable(str(path)), list[str]()
    try:
        graph = _checked(_parse(_read_bytes(path), format_suffix(path), notices))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except RecursionError:
        raise InputError(f"{name}: it is nested too deeply; keep only the nodes and edges") from None
    return replace(graph, notices=tuple(f"{name}: {notice}" for notice in notices))


def _read_bytes(path: Path) -> bytes:
    data = bytearray()
    try:
        for block in read_blocks(path.expanduser()):
            data += block
            if len(data) > MAX_FILE_MIB << 20:
                raise InputError(f"it is larger than {MAX_FILE_MIB} MiB; keep only the edges, as an edge list")
    except (OSError, RuntimeError, ValueError) as error:  # the last two: an unknown ~user, and a NUL in the path
        reason = getattr(error, "strerror", None) or "This is no path"
        raise InputError(f"{reason}; give a graph file or one of the shapes {', '.join(SHAPES)}") from None
    return bytes(data)


def _parse(data: bytes, suffix: str, notices: list[str]) -> "nx.Graph[str]":
    if _FOREIGN_SUFFIX.fullmatch(suffix):
        raise InputError(f"{suffix} files are not read; save it as an edge list, node-link JSON, GraphML or GML")
    if suffix in (".graphml", ".xml") or re.match(r"\s*<(\?xml|!--|!DOCTYPE|graphml)", text := decode(data)):
        return read_graphml(data)  # XML declares its own encoding
    if suffix == ".json" or re.match(r'\s*(\{\s*["}]|\[\s*[\[{])', text):
        return read_node_link(text)
    if suffix == ".gml" or re.search(r"(?m)^[ \t]*graph\s*\[\s", text[:4096]):
        return read_gml(text, notices)
    return read_list(text, suffix, notices)


def _checked(parsed: "nx.Graph[str]") -> Graph:
    """A list's reader gives each node, and each edge with a weight, its `line`."""
    if not 0 < len(parsed) <= MAX_NODES:
        raise InputError(TOO_MANY_NODES if parsed else "it is empty, or holds no nodes; list the graph's edges in it")
    lines = nx.get_node_attributes(parsed, "line")
    for name in parsed:
        try:
            check_name(name)
        except InputError as error:
            raise InputError(f"{_at(lines.get(name))}{error}") from None
    for one, other, edge in parsed.edges(data=True):
        if not parsed.has_edge(other, one):
            problem = "runs one way, but neighbours exchange models both ways; mark the graph as undirected"
        elif (weight := edge.get("weight")) not in (None, "") and (as_number(str(weight)) or 0) <= 0:
            problem = f"has the weight {quoted(str(weight))}, which is not a positive number; correct or delete it"
        else:
            continue
        raise InputError(f"{_at(edge.get('line'))}the edge from {quoted(one)} to {quoted(other)} {problem}")
    graph = Graph.from_edges(parsed, parsed.edges())
    largest, *others = graph.components()
    if others:
        line = next((line for name, line in lines.items() if name in others[-1]), None)
        raise InputError(
            f"{_at(line)}the graph is disconnected, with no path from {listed(others[-1])} to {listed(largest)}; add "
            f"an edge between them{f', or start line {line} with # if it is a title or header' * bool(line)}"
        )
    return graph


def _at(line: object) -> str:
    return f"line {line}: " if line else ""
