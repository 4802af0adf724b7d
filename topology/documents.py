"""Reads the formats that list their nodes apart from their edges: node-link JSON, GraphML and GML."""

import json
from typing import Any, NoReturn
from xml.parsers import expat

from ..errors import InputError
from ..text import printable
from .draft import Draft
from .graph import Graph, quoted

MAX_XML_DEPTH = 64

_NODE_LINK = '{"nodes": [{"id": "a"}, {"id": "b"}], "edges": [{"source": "a", "target": "b"}]}'
_TOO_DEEP = "it is nested too deeply; keep only the nodes and edges"


def read_node_link(text: str) -> Graph:
    document = _parse_json(text)
    if not isinstance(document, dict) or not isinstance(document.get("nodes"), list):
        raise InputError(f'it has no list of "nodes"; write it as {_NODE_LINK}')
    keys = [key for key in ("edges", "links") if key in document]
    if not keys or not isinstance(document[keys[0]], list):
        raise InputError(f'it has no list of "edges" or "links"; write it as {_NODE_LINK}')
    if document[keys[0]] != document[keys[-1]]:
        raise InputError('its "edges" and "links" differ; keep one of them')
    directed = document.get("directed")
    if directed not in (None, True, False):
        raise InputError('"directed" must be true or false, without quotes')

    draft, nodes = Draft(), document["nodes"]
    for index, node in enumerate(nodes):
        place = f"nodes[{index}]"
        name = node.get("id", node.get("name")) if isinstance(node, dict) else node
        draft.declare_node(_name(name, place, "id"), place)
    # d3's nodes have a name and no id, and its links point at them by position.
    by_position = all(isinstance(node, dict) and "id" not in node and isinstance(node["name"], str) for node in nodes)
    for index, edge in enumerate(document[keys[0]]):
        place = f"{keys[0]}[{index}]"
        if not isinstance(edge, dict):
            raise InputError(f'{place}: write an edge as {{"source": "a", "target": "b"}}')
        ends = []
        for key in ("source", "target"):
            end = edge.get(key)
            indexed = by_position and type(end) is int and 0 <= end < len(nodes)
            ends.append(nodes[end]["name"] if indexed else _name(end, place, key))
        draft.add_edge(ends[0], ends[1], place, edge.get("weight"), bool(directed))
    return draft.finish()


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_json_object)
    except json.JSONDecodeError as error:
        raise InputError(
            f"line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}); correct it there,"
            " or save the file again if it was cut short"
        ) from None
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError:
        raise InputError("a number in it has thousands of digits; shorten it") from None


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"the key {quoted(key)} appears twice in one object; keep one")
        found[key] = value
    return {key.lower(): value for key, value in found.items()} | found


def _name(value: object, place: str, key: str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (str, int):
        raise InputError(f"{place}: its {key} is missing or is no name; give text or a whole number")
    return str(value)


def read_gml(text: str) -> Graph:
    import networkx as nx

    try:
        parsed = nx.parse_gml(text.split("\n"), label="id")
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    # The parser trips in these other ways when a list stands where it expects a value, or the reverse.
    except (nx.NetworkXError, AttributeError, IndexError, TypeError, ValueError) as error:
        reason = printable(str(error).partition("\n")[0][-200:])
        raise InputError(
            f"this is not valid GML ({reason}); correct it at that (line, column) or entry, or save the file again"
        ) from None
    draft, names = Draft(), {}
    for node, attributes in parsed.nodes(data=True):
        place = f"node {quoted(str(node))}"
        names[node] = _name(attributes.get("label", node), place, "label")
        draft.declare_node(names[node], place)
    for one, other, attributes in parsed.edges(data=True):
        place = f"edge from {quoted(str(one))} to {quoted(str(other))}"
        draft.add_edge(names[one], names[other], place, attributes.get("weight"), parsed.is_directed())
    return draft.finish()


def read_graphml(data: bytes) -> Graph:
    return _GraphML().read(data)


class _GraphML:
    """On expat, because networkx's reader expands entities, gives no line numbers and drops what it cannot hold."""

    def __init__(self) -> None:
        self._parser = expat.ParserCreate(namespace_separator=" ")
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.CharacterDataHandler = self._text
        self._parser.EntityDeclHandler = self._entity
        self._parser.NotStandaloneHandler = self._entity  # with an outside DTD, expat drops entities silently
        self._draft = Draft()
        self._open: list[str] = []
        self._edges: list[tuple[str, str, str, list[str], bool]] = []
        self._weight_keys = {"weight"}
        self._in_weight = False
        self._directed: bool | None = None

    def read(self, data: bytes) -> Graph:
        try:
            self._parser.Parse(data, True)
        except (expat.ExpatError, LookupError, ValueError) as error:  # the last two: an encoding that expat lacks
            raise InputError(
                f"{self._place}: this is not valid XML ({printable(str(error))}); correct it there, or save the file"
                " again if it was cut short"
            ) from None
        for one, other, place, weight, directed in self._edges:  # an edge may come before its nodes
            self._draft.add_edge(one, other, place, "".join(weight).strip(), directed)
        return self._draft.finish()

    @property
    def _place(self) -> str:
        return f"line {self._parser.CurrentLineNumber}"

    def _start(self, qualified: str, attributes: dict[str, str]) -> None:
        tag, place = qualified.rpartition(" ")[2], self._place
        parent = self._open[-1] if self._open else None
        self._open.append(tag)
        if len(self._open) > MAX_XML_DEPTH:
            raise InputError(f"{place}: {_TOO_DEEP}")
        if parent is None and tag != "graphml":
            raise InputError(f"{place}: it starts with {quoted(tag)}, not 'graphml'; export the graph as GraphML")
        if "data" in self._open[:-1]:
            return  # a drawing program's own elements
        if tag == "key" and attributes.get("attr.name", "").lower() == "weight":
            self._weight_keys.add(attributes.get("id", ""))
        elif tag == "graph":
            if self._directed is not None:
                raise InputError(f"{place}: a second graph starts here; keep one, with no groups nested in it")
            self._directed = attributes.get("edgedefault", "").lower() == "directed"
        elif tag == "node":
            self._draft.declare_node(_name(attributes.get("id"), place, "id"), place)
        elif tag == "edge":
            one, other = (_name(attributes.get(key), place, key) for key in ("source", "target"))
            directed = attributes.get("directed", str(self._directed)).lower() in ("true", "1")
            self._edges.append((one, other, place, [], directed))
        elif tag == "data":
            self._in_weight = parent == "edge" and attributes.get("key") in self._weight_keys
        elif parent == "graph" and tag != "desc":
            raise InputError(f"{place}: a graph cannot hold {quoted(tag)} here; use only 'node' and 'edge'")

    def _end(self, qualified: str) -> None:
        self._open.pop()
        self._in_weight = False

    def _text(self, text: str) -> None:
        if self._in_weight:
            self._edges[-1][3].append(text)

    def _entity(self, *declaration: object) -> NoReturn:
        raise InputError(f"{self._place}: XML entities are not read; remove the DOCTYPE and write their text in place")
