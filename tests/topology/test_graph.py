import math
import subprocess
import sys
from pathlib import Path

import pytest

from covey.errors import InputError
from covey.text import natural_key
from covey.topology.graph import Graph, check_name
from covey.topology.load import load_graph


def test_names_sort_as_people_count():
    names = ["1", "2", "10", "site 2", "site 10", "site²"]
    assert sorted(set(names), key=natural_key) == names
    assert natural_key("01") != natural_key("1")


def test_a_graph_does_not_depend_on_the_order_it_was_given_in():
    one = Graph.from_edges(["10", "2", "1"], [("10", "2"), ("2", "1"), ("1", "2"), ("1", "1")])
    assert one == Graph.from_edges(["1", "2", "10"], [("1", "2"), ("2", "10")])
    assert one.names == ("1", "2", "10")
    assert one.edges == [("1", "2"), ("2", "10")]


def test_a_star_has_the_metropolis_hastings_weights():
    star = load_graph("star", 4, 0)
    assert star.mixing("0") == dict.fromkeys("0123", 0.25)
    assert star.mixing("1") == {"0": 0.25, "1": 0.75}


@pytest.mark.parametrize("spec", ["grid", "erdos:0.3", "smallworld:4:0.5"])
def test_mixing_is_symmetric_and_sums_to_one(spec):
    graph = load_graph(spec, 14, 1)
    for name in graph.names:
        weights = graph.mixing(name)
        assert math.fsum(weights.values()) == pytest.approx(1, abs=1e-15)
        assert all(0 < weight == graph.mixing(other)[name] for other, weight in weights.items())


@pytest.mark.parametrize("spec", ["full", "ring"])
def test_every_weight_of_a_regular_graph_is_the_same_float(spec):
    for count in range(1, 32):
        graph = load_graph(spec, count, 0)
        assert len({weight for name in graph.names for weight in graph.mixing(name).values()}) == 1


def test_a_node_leaves_with_its_edges():
    assert load_graph("ring", 4, 0).without("1").edges == [("0", "3"), ("2", "3")]
    assert load_graph("star", 3, 0).without("0").components() == [{"1"}, {"2"}]


def test_a_name_is_any_text_of_1_to_64_characters():
    assert [check_name(name) for name in ("../\n", "é" * 64)] == ["../\n", "é" * 64]
    for name in ("", "x" * 65, "\ud800"):
        with pytest.raises(InputError):
            check_name(name)


def test_the_default_shape_loads_no_heavy_library_and_the_others_only_networkx():
    code = (
        "import sys; from covey.topology.load import load_graph;"
        "heavy = lambda: print(*{'matplotlib', 'networkx', 'numpy', 'pyarrow', 'torch'} & set(sys.modules));"
        "load_graph('full', 5, 0); heavy();"
        "load_graph('ring', 5, 0); load_graph('regular:4', 9, 0); load_graph(sys.argv[1], 10, 0); heavy()"
    )
    ring = Path(__file__).parents[2] / "examples" / "ring.txt"
    assert subprocess.check_output([sys.executable, "-c", code, ring], text=True).splitlines() == ["", "networkx"]
