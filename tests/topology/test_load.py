from pathlib import Path

import pytest

from covey.errors import InputError
from covey.topology.load import is_shape, load_graph

EXAMPLES = Path(__file__).parents[2] / "examples"
RANDOM = ["regular:2", "regular:3", "regular:8", "erdos:0.25", "smallworld:4:0.5"]


@pytest.mark.parametrize(
    ("spec", "count", "degrees"),
    [
        ("FULL", None, [9] * 10),
        ("Ring", 5, [2] * 5),
        ("star", 4, [3, 1, 1, 1]),
        ("grid", 9, [2, 3, 2, 3, 4, 3, 2, 3, 2]),
        ("grid", 7, [2, 3, 2, 3, 3, 2, 1]),
        ("regular:2", 200, [2] * 200),
        ("regular:3", 10, [3] * 10),
        ("regular:7", 10, [7] * 10),
        ("regular:9", 10, [9] * 10),
        ("erdos:1", 4, [3] * 4),
        ("smallworld:4:0", 8, [4] * 8),
    ],
)
def test_a_shape_has_its_degrees(spec, count, degrees):
    graph = load_graph(spec, count, 0)
    assert graph.names == tuple(map(str, range(len(degrees))))
    assert [len(graph.neighbours[name]) for name in graph.names] == degrees


@pytest.mark.parametrize("spec", ["full", "ring", "star", "grid", *RANDOM])
def test_every_shape_works_for_one_and_two_nodes(spec):
    assert load_graph(spec, 1, 0).mixing("0") == {"0": 1.0}
    assert load_graph(spec, 2, 0).edges == [("0", "1")]


@pytest.mark.parametrize("spec", RANDOM)
def test_a_random_shape_is_connected_and_follows_the_seed(spec):
    graphs = [load_graph(spec, 12, seed) for seed in range(8)]
    assert all(len(graph.components()) == 1 for graph in graphs)
    assert graphs[0] == load_graph(spec, 12, 0) != graphs[1]


def test_erdos_joins_the_given_share_of_pairs():
    assert len(load_graph("erdos:0.3", 200, 0).edges) == pytest.approx(0.3 * 200 * 199 / 2, rel=0.04)


def test_rewiring_keeps_the_number_of_edges():
    assert {len(load_graph("smallworld:6:1", 9, seed).edges) for seed in range(20)} == {27}


def test_names_are_laid_on_a_shape_in_the_order_given():
    graph = load_graph("star", ["hub", "b", "a"], 0)
    assert graph.names == ("a", "b", "hub")
    assert graph.neighbours["hub"] == ("a", "b")


def test_a_path_is_not_a_shape():
    assert [is_shape(spec) for spec in ("RING", "erdos:x", "ring.txt", "./ring")] == [True, True, False, False]


@pytest.mark.parametrize(
    ("spec", "nodes", "message"),
    [
        ("rign", 5, "rign: No such file.*shapes full, ring"),
        ("ring:3", 5, "write it as ring"),
        ("smallworld:4", 9, "write it as smallworld:K:P"),
        ("regular:2.5", 9, "whole number"),
        ("regular:3", 9, "make K or the number of nodes even"),
        ("regular:9", 9, "from 2 to 8"),
        ("smallworld:3:0.1", 9, "even number"),
        ("erdos:30", 9, "from 0 to 1"),
        ("erdos:nan", 9, "from 0 to 1"),
        ("erdos:0.001", 30, "none of 100 draws.*raise P"),
        ("full", 0, "from 1 to 1024"),
        ("full", 10**9, "from 1 to 1024"),
        ("ring", ["a", "b", "a"], "more than one node is named 'a'"),
        (str(EXAMPLES), None, "directory"),
        (str(EXAMPLES / "ring.txt"), 12, "it has 10 nodes .* but 12"),
        (str(EXAMPLES / "ring.txt"), [*"012345678", "x"], "lacks 'x' and has the extra '9'"),
    ],
)
def test_an_impossible_request_says_what_to_change(spec, nodes, message):
    with pytest.raises(InputError, match=message):
        load_graph(spec, nodes, 0)


@pytest.mark.parametrize("shape", ["ring", "full"])
@pytest.mark.parametrize("nodes", [None, 10, list("9876543210")])
def test_the_example_files_equal_their_shapes(shape, nodes):
    assert load_graph(str(EXAMPLES / f"{shape}.txt"), nodes, 0) == load_graph(shape, 10, 0)
