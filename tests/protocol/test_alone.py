"""A node without peers waits for them, for a bounded time."""

import pytest

from covey.protocol.reasons import Cause, Reason
from support.simulator import MOST_ALONE, Network, ring, shifting_ring

EVERY_MODE = pytest.mark.parametrize("mode", ["gossip", "async", "leader"])


def rounds_alone(node):
    return [adoption["round"] for adoption in node.adoptions if adoption["used"] == [node.name]]


def logged(node, event):
    return [entry for entry in node.logs if entry["event"] == event]


def under_way(nodes, mode, **settings):
    network = Network(nodes, mode, rounds=40, voters=["0"], **settings).start()
    network.run(5, lambda: network[0].round == 3)
    return network


@EVERY_MODE
def test_a_node_whose_peers_are_all_frozen_loses_no_round(mode):
    network = under_way(4, mode)
    for name in "123":
        network[name].frozen_until = network.now + 15
    network.run(14)
    assert network[0].round < 8
    assert network[0].core.rounds.waiting() == dict.fromkeys("123", Reason(Cause.SILENT))
    network.finish()
    assert all(len(node.adoptions) == 40 and not rounds_alone(node) and not logged(node, "alone") for node in network)


@EVERY_MODE
@pytest.mark.parametrize(("deadline", "most"), [(6, 0), (0.1, 2)])
def test_a_deadline_does_not_use_up_the_rounds_of_a_node_that_is_cut_off(mode, deadline, most):
    network = under_way(3, mode, timeout=5, deadline=deadline)
    network.partition([0])
    network.run(15)
    assert len(rounds_alone(network[0])) <= most


@pytest.mark.parametrize("mode", ["gossip", "async"])
def test_a_node_that_is_cut_off_waits_and_then_ends_with_the_others(mode):
    network = under_way(3, mode)
    network[1].train_time = network[2].train_time = 0.5
    network.partition([0])
    network.run(10)
    assert network[0].round < 8
    network.heal()
    network.finish()
    assert len(rounds_alone(network[0])) <= 1
    assert len(network[0].adoptions[-1]["used"]) == 3


@EVERY_MODE
def test_the_survivor_of_two_waits_once_and_then_finishes_alone_and_says_so(mode):
    network = under_way(2, mode)
    network[1].crash()
    assert not network.run(network.rules.give_up, lambda: rounds_alone(network[0]))
    network.finish(5)
    assert network[0].final and network[0].exit.failure is None
    assert [entry["peers"] for entry in logged(network[0], "alone")] == [{"1": "its connection closed"}]


@EVERY_MODE
def test_the_survivor_of_two_loses_at_most_one_round_if_its_peer_is_restarted_in_time(mode):
    network = under_way(2, mode)
    network[1].stop()
    network.run(15)
    network.start().finish()
    assert network[0].final and len(rounds_alone(network[0])) <= 1  # the one at which its peer catches up


@pytest.mark.parametrize("mode", ["gossip", "async"])
def test_nobody_waits_for_peers_that_have_finished(mode):
    network = under_way(3, mode)
    network[0].frozen_until = network.now + 10
    network.finish(15)
    assert network[0].final


@EVERY_MODE
@pytest.mark.parametrize(("nodes", "size"), [(1, 24), (2, 0)], ids=["a single node", "nothing shared"])
def test_a_node_that_needs_no_peer_waits_for_none(mode, nodes, size):
    network = under_way(nodes, mode, size=size)
    if nodes == 2:
        network[1].crash()
    network.finish(5)
    assert network[0].round == 41 and not logged(network[0], "alone")


def test_former_neighbours_do_not_count_as_company():
    network = under_way(5, "gossip", timeout=5)
    network[1].crash()
    network[4].crash()
    network.run(1)
    network.swap(ring, told=0)
    network.run(10)
    assert len(rounds_alone(network[0])) <= MOST_ALONE
    assert set(network[0].core.rounds.waiting()) == {"1", "4"}


def test_under_a_changing_graph_dead_neighbours_of_one_round_hold_up_nobody():
    network = under_way(6, "gossip", graph=shifting_ring)
    network[1].crash()
    network[2].crash()
    network.finish(network.rules.give_up)
    assert all(network[name].final for name in "0345")


@pytest.mark.parametrize("compress", [None, "changes"])
@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_a_fast_async_node_mixes_in_every_round_and_ends_on_recent_models(staleness, compress):
    network = Network(4, "async", rounds=12, staleness=staleness, compress=compress)
    for name in "123":
        network[name].train_time = 5
    network.start().run(120, lambda: network[0].final)
    assert max(len(network[name].trainings) for name in "123") >= 12 - staleness
    network.finish()
    assert not any(rounds_alone(node) for node in network)


def test_an_async_node_does_not_wait_for_neighbours_that_it_declines():
    network = Network(2, "async", rounds=30)
    network[0].shuns, network[1].train_time = frozenset("1"), 5
    assert network.start().run(10, lambda: network[0].final)
