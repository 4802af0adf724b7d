"""Nodes that come into a gossip run under way start from the model that the others have reached."""

import pytest

from covey.protocol.reasons import Cause
from support.simulator import Network, full, ring

BOTH_MODES = pytest.mark.parametrize("mode", ["gossip", "async"])
JOINS_AT = 22


def growing(mode, newcomers, shape=ring, rounds=80, **settings):
    """Two founders, and newcomers that are in the graph from `JOINS_AT` on."""

    def graph(names, name, round):
        return shape(names if round >= JOINS_AT or name not in "01" else names[:2], name, round)

    network = Network(2 + newcomers, mode, rounds=rounds, graph=graph, **settings)
    for name in network.names[2:]:
        network[name].first_round = JOINS_AT
    network[0].start()
    network[1].start()
    return network


def check_caught_up(node, since, earlier=0):
    """Its first round is the others', is made of their models alone, and comes before any training."""
    first = node.adoptions[earlier]
    assert first["round"] >= since and set(first["used"]) - {node.name}
    assert first["round"] not in node.trainings
    assert node.final and node.exit.failure is None


@BOTH_MODES
@pytest.mark.parametrize("deadline", [None, 0.02])
@pytest.mark.parametrize("shape", [ring, full])
@pytest.mark.parametrize("newcomers", [1, 2, 5])
@pytest.mark.parametrize("moment", [JOINS_AT - 3, JOINS_AT, JOINS_AT + 15])
def test_newcomers_take_the_founders_model_before_they_train(mode, deadline, shape, newcomers, moment):
    network = growing(mode, newcomers, shape, deadline=deadline)
    assert network.run(20, lambda: network[0].round >= moment)
    network.start().finish()
    for node in list(network)[2:]:
        check_caught_up(node, JOINS_AT)
        assert min(node.trainings) > node.adoptions[0]["round"]


@BOTH_MODES
def test_nodes_that_were_added_to_a_stopped_run_take_its_model(mode):
    network = growing(mode, 3)
    network.run(20, lambda: network[0].round == JOINS_AT - 1)
    network[0].stop()
    network[1].stop()
    network.start().finish()
    for name in "234":
        check_caught_up(network[name], JOINS_AT)


@BOTH_MODES
def test_newcomers_that_reach_only_each_other_fail_and_do_not_train(mode):
    network = growing(mode, 2)
    network.partition("23")
    network.start().finish()
    for name in "23":
        assert not network[name].trainings and not network[name].final
        assert network[name].exit.failure.cause == Cause.NO_MODEL_TO_JOIN


@pytest.mark.parametrize(("mode", "dead"), [("async", "23"), ("gossip", "23"), ("gossip", "234"), ("gossip", "234567")])
@pytest.mark.parametrize("stopped", [False, True], ids=["the others run", "the others are resumed too"])
def test_adjacent_nodes_that_return_after_a_crash_do_not_replay_the_run(mode, dead, stopped):
    network = Network(2 + len(dead), mode, rounds=80, graph=ring).start()
    network.run(20, lambda: network[0].round == 6)
    for name in dead:
        network[name].crash()
    network.run(20, lambda: network[0].round == 40)
    for name in "01" * (stopped and mode == "gossip"):
        network[name].stop()
    earlier = {name: len(network[name].adoptions) for name in dead}
    network.start().finish()
    for name in dead:
        replayed = [each for each in network[name].adoptions[earlier[name] :] if each["round"] < 35]
        assert len(replayed) <= len(dead) - 2
        check_caught_up(network[name], 35, earlier[name] + len(replayed))


def test_a_node_that_ran_ahead_alone_does_not_drag_a_ring_along_when_all_are_resumed():
    network = Network(4, rounds=60, graph=ring, give_up=2).start()
    network.run(20, lambda: network[0].round == 3)
    for name in "012":
        network[name].train_time = 1
    network.partition([3])
    network.run(20, lambda: network[3].round == 50)
    for node in network:
        node.stop()
    network.heal()
    network.start().finish()
    assert all(len(network[name].adoptions) == 60 for name in "012")
