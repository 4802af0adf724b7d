import pytest

from covey.topology.load import load_graph
from covey.topology.roster import Era, Roster


def roster_of(era):
    return Roster("run", 0, "key", (), (), (era,))


@pytest.mark.parametrize(
    ("spec", "edges"),
    [
        ("ring", "04 05 12 15 23 34"),
        ("grid", "02 04 05 12 14 23 35"),
        ("regular:2", "02 04 12 13 35 45"),
        ("regular:3", "01 03 04 12 15 23 25 34 45"),
        ("erdos:0.5", "04 12 13 14 15 23 24 34 35 45"),
        ("smallworld:4:0.9", "02 03 05 12 13 14 15 23 25 34 35 45"),
    ],
)
def test_a_round_is_redrawn_as_version_0_1_0_drew_it(spec, edges):
    roster = roster_of(Era.of(load_graph(spec, 6, 0), spec, 1))
    assert roster.graph(3, seed=5, redraw_every=1).edges == [tuple(edge) for edge in edges.split()]


def test_a_stored_graph_holds_whatever_its_shape_would_give_today():
    roster = roster_of(Era(1, "erdos:0.9", ("a", "b", "c", "d"), ((0, 2), (1, 2), (1, 3))))
    stored = [("a", "c"), ("b", "c"), ("b", "d")]
    assert roster.graph(9).edges == roster.graph(2, redraw_every=2).edges == roster.newest_graph.edges == stored
