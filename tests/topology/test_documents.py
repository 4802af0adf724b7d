import gzip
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
        (weighted(0), "weight '0', which is not a positive number"),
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
        ("igraph.gml", 'graph [ node [ id 0 name "a" ] node [ id 1 name "b" ] edge [ source 1 target 0 ] ]'),
        ("late.xml", '<graphml><graph><edge source="a" target="b"/><node id="a"/><node id="b"/></graph></graphml>'),
    ],
)
def test_other_programs_dialects_are_read(read, name, text):
    assert read(name, text).edges == [("a", "b")]


@pytest.mark.parametrize("name", ["g.gml", "links.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_any_encoding_and_gzip_give_the_same_graph(read, name, encoding):
    content = WRITERS[name](weighted(1)).replace("&#227;", "ã").encode(encoding)
    assert read(name, content) == read(f"{name}.gz", gzip.compress(content)) == Graph.from_edges(weighted(1), EDGES)


def test_gml_may_have_parallel_edges_without_saying_so(read):
    edge = "edge [ source 0 target 1 ] "
    graph = read("g.gml", f'# a graph [\ngraph\n[ node [ id 0 label "a" ] node [ id 1 label "b" ] {edge * 2} ]')
    assert (graph.edges, graph.notices) == ([("a", "b")], ())


def test_gml_nodes_go_by_their_ids_if_labels_repeat(read):
    nodes = " ".join(f'node [ id {number} label "{label}" ]' for number, label in enumerate("aba"))
    graph = read("g.gml", f"graph [ {nodes} edge [ source 0 target 1 ] edge [ source 1 target 2 ] ]")
    assert graph.edges == [("0", "1"), ("1", "2")]
    assert "go by their ids, since labels repeat or are no names: 'a'" in graph.notices[0]


def test_a_flaw_in_an_attribute_that_is_not_used_does_not_refuse_graphml(read):
    keys = '<key id="size" attr.name="size" attr.type="int"/><key id="bare"/>'
    nodes = '<node id="a"><data key="size">big</data><port name="p"/></node><node id="b"><data key="new"/></node>'
    text = f'<graphml xmlns="urn:old">{keys}<graph>{nodes}<edge source="a" target="b"/></graph></graphml>'
    assert read("g.graphml", text).edges == [("a", "b")]


FAULTS = [
    ("g.json", '{"nodes": [],\n}', "line 2 column 1"),
    ("g.json", '{"edges": []}', "no 'nodes'.*write it as"),
    ("g.json", '{"nodes": [1]}', "no 'edges'"),
    ("g.json", '{"nodes": [1], "edges": [], "links": [{}]}', "keep one"),
    ("g.json", '{"nodes": [1], "nodes": [2], "edges": []}', "appears twice"),
    ("g.json", '{"nodes": [1, "1"], "edges": []}', "more than one node is named '1'"),
    ("g.json", '{"nodes": [{"id": null}], "edges": []}', "id is missing"),
    ("g.json", '{"nodes": [1], "edges": [{"source": 1, "target": 2}]}', "'2', which is not among"),
    ("g.json", "[" * 100_000, "nested too deeply"),
    ("g.json", "9" * 9000, "digits"),
    ("g.gml", "graph [ " + "a [ " * 5000, "nested too deeply"),
    ("g.gml", "graph [ node 1 ]", "not valid GML"),
    ("g.gml", "graph [ node [ id 0 ] node [ id 0 ] ]", "id 0 is duplicated"),
    ("g.graphml", '<graphml><graph><node id="a"/><node id="a"/></graph></graphml>', "more than one node is named 'a'"),
    ("g.graphml", '<graphml><graph><node id="a"/><edge source="a" target="b"/></graph></graphml>', "'b', which is not"),
    ("g.graphml", '<graphml><graph><node id="a"><graph/></node></graph></graphml>', "no groups nested"),
    ("g.graphml", '<!DOCTYPE g [\n<!ENTITY a "b">]><graphml/>', "XML entities"),
    ("g.graphml", '<!DOCTYPE g SYSTEM "g.dtd"><graphml><graph><node id="a&b;"/></graph></graphml>', "XML entities"),
    ("g.graphml", "<graphml>" + "<a>" * 100_000 + "</a>" * 100_000 + "</graphml>", "it must hold one graph"),
    ("g.graphml", "<graphml>" + "<a/>" * 3_000_000, "XML tags"),
    ("g.graphml", '<!DOCTYPE g [<!ENTITY a "b">]><graphml/>'.encode("utf-16"), "entities are not read"),
    ("g.graphml", "<graphml><graph/>\n<graph/></graphml>", "must hold one graph"),
    ("g.graphml", "<graphml><graph><hyperedge/></graph></graphml>", "hyperedge"),
    ("g.graphml", '<?xml version="1.0" encoding="nope"?><graphml/>', "not valid XML"),
    ("g.xml", "<gexf/>", "export the graph as GraphML"),
    ("g.dot", "graph { a -- b }", "files are not read"),
    ("g.txt", bytes(range(256)), "is not text"),
    ("g.txt.gz", gzip.compress(bytes(2**20)) * 1000, "larger than 32 MiB"),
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
