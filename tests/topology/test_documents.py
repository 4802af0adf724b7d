import json

import networkx as nx
import pytest

from covey.errors import InputError
from covey.topology.files import MAX_FILE_MIB, read_graph
from covey.topology.graph import Graph

WRITERS = {
    "edges.json": lambda graph: json.dumps(nx.node_link_data(graph, edges="edges"), indent=1),
    "links.json": lambda graph: json.dumps(nx.node_link_data(graph, edges="links"), ensure_ascii=False),
    "g.graphml": lambda graph: "\n".join(nx.generate_graphml(graph)),
    "g.gml": lambda graph: "\n".join(nx.generate_gml(graph)),
}
EDGES = [("São Paulo", '<a> & "b"'), ("São Paulo", "10"), ("10", "2")]
each_format = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_graph(tmp_path / name)

    return read


def weighted(weight, kind=nx.Graph):
    return kind([(one, other, {"weight": weight}) for one, other in EDGES])


@each_format
@pytest.mark.parametrize("suffix", ["", ".txt"])
@pytest.mark.parametrize("source", [weighted(0.5), weighted(2, nx.MultiGraph), weighted(1).to_directed()])
def test_what_networkx_writes_is_read_under_any_suffix(read, name, suffix, source):
    assert read(name + suffix, "\ufeff" + WRITERS[name](source)) == Graph.from_edges(source, EDGES)


@each_format
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nx.Graph(), "no nodes"),
        (nx.union(weighted(1), nx.empty_graph(["alone"])), "no path from 'alone'"),
        (weighted(0), "weight of 0"),
        (weighted(-2.5), "not a positive number"),
        (weighted(1, nx.DiGraph), "runs one way"),
        (nx.path_graph(1025), "more than 1024 nodes"),
    ],
)
def test_the_same_rules_hold_in_every_format(read, name, source, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(name, WRITERS[name](source))


@each_format
def test_a_file_cut_short_anywhere_is_refused(read, name):
    text = WRITERS[name](weighted(1))
    for end in range(0, len(text), 3):
        with pytest.raises(InputError, match=name):
            read(name, text[:end])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d3.json", '{"nodes": [{"name": "b"}, {"name": "a"}], "links": [{"source": 0, "target": 1}]}'),
        ("bare.json", '{"Nodes": ["a", "b"], "Edges": [{"Source": "a", "Target": "b"}]}'),
        ("ids.gml", 'graph [ node [ id "a" ] node [ id 1 label "b" ] edge [ source "a" target 1 ] ]'),
        ("late.xml", '<graphml><graph><edge source="a" target="b"/><node id="a"/><node id="b"/></graph></graphml>'),
    ],
)
def test_other_programs_dialects_are_read(read, name, text):
    assert read(name, text).edges == [("a", "b")]


FAULTS = [
    ("g.json", '{"nodes": [],\n}', "line 2, column 1"),
    ("g.json", '{"a": ["b"]}', 'no list of "nodes"'),
    ("g.json", '{"nodes": [1]}', 'no list of "edges"'),
    ("g.json", '{"nodes": [1], "edges": [], "links": [{}]}', "keep one"),
    ("g.json", '{"nodes": [1], "nodes": [2], "edges": []}', "appears twice"),
    ("g.json", '{"nodes": [1, "1"], "edges": []}', r"nodes\[1\]: '1' is already"),
    ("g.json", '{"nodes": [{"id": null}], "edges": []}', r"nodes\[0\]: its id"),
    ("g.json", '{"nodes": [1], "edges": [{"source": 1, "target": 2}]}', r"edges\[0\]: '2' is not among"),
    ("g.json", "[" * 100_000, "nested too deeply"),
    ("g.json", "9" * 9000, "digits"),
    ("g.gml", "graph [ " + "a [ " * 5000, "nested too deeply"),
    ("g.gml", "graph [ node 1 ]", "not valid GML"),
    ("g.gml", 'graph [ node [ id 0 label "a" ] node [ id 1 label "a" ] ]', "'a' is already"),
    ("g.graphml", '<!DOCTYPE g [\n<!ENTITY a "b">]><graphml/>', "line 2: XML entities"),
    ("g.graphml", '<!DOCTYPE g SYSTEM "g.dtd"><graphml><graph><node id="a&b;"/></graph></graphml>', "XML entities"),
    ("g.graphml", "<graphml>" + "<a>" * 100, "nested too deeply"),
    ("g.graphml", "<graphml><graph/>\n<graph/></graphml>", "line 2: a second graph"),
    ("g.graphml", "<graphml><graph><hyperedge/></graph></graphml>", "hyperedge"),
    ("g.graphml", '<?xml version="1.0" encoding="nope"?><graphml/>', "not valid XML"),
    ("g.xml", "<gexf/>", "export the graph as GraphML"),
    ("g.dot", "graph { a -- b }", "files are not read"),
    ("g.txt", "a b\nb é\n".encode("latin-1"), "line 2: this is not UTF-8"),
    ("g.txt", "a b\n".encode("utf-16-le"), "save it as UTF-8"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_faulty_file_is_refused_with_its_place(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(name, content)


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "g.txt").open("wb") as file:
        file.truncate(2 * MAX_FILE_MIB << 20)
    with pytest.raises(InputError, match="larger than 32 MiB"):
        read_graph(tmp_path / "g.txt")
