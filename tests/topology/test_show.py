import math
from itertools import combinations

import networkx as nx
import numpy as np
import pytest

from covey.errors import InputError
from covey.topology.layout import positions
from covey.topology.load import load_graph
from covey.topology.matrices import adjacency, hops, spectral_gap
from covey.topology.show import describe, draw

SPECS = ["full", "ring", "star", "grid", "regular:3", "erdos:0.25", "smallworld:4:0.2"]


@pytest.mark.parametrize(
    ("spec", "count", "gap"),
    [("full", 1, 1), ("full", 10, 1), ("star", 10, 1 / 10), ("ring", 10, 2 / 3 * (1 - math.cos(math.pi / 5)))],
)
def test_the_spectral_gap_matches_its_closed_form(spec, count, gap):
    assert spectral_gap(adjacency(load_graph(spec, count, 0))) == pytest.approx(gap)


@pytest.mark.parametrize("spec", SPECS)
def test_the_spectral_gap_is_that_of_the_weights_that_nodes_mix_by(spec):
    graph = load_graph(spec, 18, 3)
    rows = [[graph.mixing(name).get(other, 0) for other in graph.names] for name in graph.names]
    assert spectral_gap(adjacency(graph)) == pytest.approx(1 - sorted(abs(np.linalg.eigvals(rows)))[-2])


@pytest.mark.parametrize("spec", [*SPECS, "erdos:0.7"])
@pytest.mark.parametrize("count", [2, 6, 18])
def test_the_hops_agree_with_networkx(spec, count):
    graph = load_graph(spec, count, 3)
    assert (hops(adjacency(graph)) == nx.floyd_warshall_numpy(nx.Graph(graph.edges), graph.names)).all()


def test_the_description_gives_the_figures_and_spells_out_control_characters():
    lines = [" ".join(line.split()) for line in describe(load_graph("star", ["\x1b[2J", "a", "b\n"], 0)).split("\n")]
    assert lines[:5] == ["nodes 3", "edges 2", "degrees min 1, mean 1.333, max 2", "diameter 2", "spectral gap 0.3333"]
    assert lines[7] == r"\x1b[2J 2 a, b\n"


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("count", [2, 6, 16])
def test_the_layout_repeats_and_keeps_nodes_apart_on_the_page(spec, count):
    graph = load_graph(spec, count, 0)
    places = positions(graph)
    assert places == positions(graph)
    assert places.keys() == set(graph.names)
    assert all(abs(value) <= 1 for place in places.values() for value in place)
    assert min(math.dist(*pair) for pair in combinations(places.values(), 2)) > 0.1


def test_a_shuffled_ring_is_drawn_as_a_ring():
    graph = load_graph("regular:2", 12, 0)
    places = positions(graph)
    assert len({round(math.dist(places[one], places[other]), 9) for one, other in graph.edges}) == 1


@pytest.mark.parametrize(("name", "mark"), [("g.PNG", b"PNG"), ("g.svg", b"<svg"), ("g.pdf", b"%PDF")])
def test_the_suffix_picks_the_picture_format_and_names_stay_text(tmp_path, name, mark):
    draw(load_graph("ring", [r"$\nope{$", "--><script>", "東京"], 0), tmp_path / name)
    picture = (tmp_path / name).read_bytes()
    assert mark in picture[:400]
    assert b"<script>" not in picture


@pytest.mark.parametrize(("name", "message"), [("g.txt", ".png, .svg, .pdf"), ("absent/g.png", "No such file")])
def test_a_picture_that_cannot_be_saved_says_why(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        draw(load_graph("ring", 3, 0), tmp_path / name)
