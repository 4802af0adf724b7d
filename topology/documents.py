"""Has networkx read node-link JSON, GraphML and GML, and refuses what it would drop or make up in silence."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

import networkx as nx

from ..errors import InputError
from ..text import printable
from .graph import MAX_NAME_LENGTH, MAX_NODES, TOO_MANY_NODES, listed

MAX_XML_TAGS = 3_000_000


@contextmanager
def _reading(form: str, fix: str = "correct it, or save the file again if it was cut short") -> Iterator[None]:
    try:
        yield
    # networkx trips in these other ways when a list stands where it expects a value, or the reverse.
    except (nx.NetworkXError, ElementTree.ParseError, AttributeError, LookupError, TypeError, ValueError) as error:
        reason = printable(str(error).partition("\n")[0][-200:])
        raise InputError(f"this is not valid {form} ({'no ' * (type(error) is KeyError)}{reason}); {fix}") from None


def _name(value: object) -> str:
    if type(value) not in (str, int) and not (isinstance(value, float) and value.is_integer()):
        raise InputError("a node's id is missing or is no name; give text or a whole number")
    return str(int(value) if isinstance(value, float) else value)


def _as_declared(graph: "nx.Graph[str]", declared: Iterable[object]) -> "nx.Graph[str]":
    """networkx merges nodes that share a name, and adds any that an edge names."""
    counts = Counter(map(_name, declared))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"more than one node is named {listed(repeated)}; give each its own name")
    if unknown := set(graph) - set(counts):
        raise InputError(f"an edge names {listed(unknown)}, which is not among the nodes; add it, or correct the edge")
    return graph


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise InputError(f"a key appears twice in the object that has {listed(found)}; keep one")
    return {key.lower(): value for key, value in pairs} | found


def read_node_link(text: str) -> "nx.Graph[str]":
    with _reading("JSON"):
        document = json.loads(text, object_pairs_hook=_json_object)
    example = '{"nodes": [{"id": "a"}, {"id": "b"}], "edges": [{"source": "a", "target": "b"}]}'
    with _reading("node-link JSON", f"write it as {example}"):
        edges = document["links" if "links" in document else "edges"]
        if edges != document.get("edges", edges):
            raise InputError('its "edges" and "links" differ; keep one of them')
        nodes = [node if isinstance(node, dict) else {"id": node} for node in document["nodes"]]
        names = [_name(node.get("id", node.get("name"))) for node in nodes]
        # d3's nodes have a name and no id, and its links point at them by position.
        places = dict(enumerate(names)) if all("id" not in node and type(node["name"]) is str for node in nodes) else {}
        edges = [
            edge | {end: _name(places.get(edge[end], edge[end])) for end in ("source", "target")} for edge in edges
        ]
        data = {"directed": document.get("directed"), "nodes": [{"id": name} for name in names], "edges": edges}
        return _as_declared(nx.node_link_graph(data, edges="edges"), names)


def read_gml(text: str, notices: list[str]) -> "nx.Graph[str]":
    if len(re.findall(r"\bnode\s*\[", text)) > 2 * MAX_NODES:  # networkx would take minutes to find that out
        raise InputError(TOO_MANY_NODES)
    # The Topology Zoo, for one, has parallel edges without saying so.
    text = re.sub(r"(?m)^[^#\n]*?\bgraph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
    with _reading("GML"):
        graph = nx.parse_gml(text.split("\n"), label="id")
    names = {node: _name(fields.get("label", fields.get("name", node))) for node, fields in graph.nodes(data=True)}
    counts = Counter(names.values())
    if unfit := [name for name, count in counts.items() if count > 1 or not 0 < len(name) <= MAX_NAME_LENGTH]:
        notices.append(f"the nodes go by their ids, since labels repeat or are no names: {listed(unfit)}")
        names = {node: _name(node) for node in graph}
    return _as_declared(nx.relabel_nodes(graph, names), names.values())


def read_graphml(data: bytes) -> "nx.Graph[str]":
    if re.search(rb"<!ENTITY|<!DOCTYPE\s+\S+\s+(SYSTEM|PUBLIC)", data.replace(b"\0", b"")):  # also in UTF-16
        raise InputError("XML entities are not read; remove the DOCTYPE and write their text in place")
    if data.count(b"<") > MAX_XML_TAGS:
        raise InputError(f"it has over {MAX_XML_TAGS:,} XML tags; keep only the nodes and edges")
    with _reading("XML"):
        root = ElementTree.fromstring(data)
    if not root.tag.endswith("graphml") or len(graphs := root.findall(".//{*}graph")) != 1:
        raise InputError("it must hold one graph, with no groups nested in it; export the graph as GraphML")
    weights = {"weight"} | {key.get("id") for key in root if key.get("attr.name", "").lower() == "weight"}
    for element in [*graphs[0], *graphs]:  # networkx would refuse the file for a flaw in any attribute
        element[:] = [part for part in element if not part.tag.endswith(("data", "port")) or part.get("key") in weights]
    reader: Any = nx.GraphMLReader(force_multigraph=True)
    reader.NS_GRAPHML = "*"  # programs spell the namespace in several ways
    with _reading("GraphML"):
        graph = reader.make_graph(graphs[0], {key: {"name": "weight", "type": str.strip} for key in weights}, {})
    return _as_declared(graph, (node.get("id") for node in graphs[0].findall("{*}node")))
