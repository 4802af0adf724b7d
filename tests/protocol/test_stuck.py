"""Trainers that hang while their daemons go on answering."""

import pytest

from covey.protocol.messages import Chunk
from covey.protocol.reasons import Cause, Reason
from support.simulator import STUCK_AFTER, Network

EVERY_MODE = pytest.mark.parametrize("mode", ["gossip", "async", "leader"])


def under_way(nodes, mode, rounds=20, **settings):
    network = Network(nodes, mode, rounds, **settings).start()
    network.run(5, lambda: network[0].round == 3)
    return network


@EVERY_MODE
@pytest.mark.parametrize("deadline", [None, 0.5])
@pytest.mark.parametrize("victim", "02")
@pytest.mark.parametrize("moment", range(8))
def test_the_others_finish_without_a_stuck_node_which_then_fails(mode, deadline, victim, moment):
    network = under_way(4, mode, deadline=deadline, seed=moment)
    network.run(0.013 * moment)
    network[victim].hang()
    network.finish(STUCK_AFTER + 5)
    assert network[victim].exit.failure.cause == Cause.LEFT_BEHIND
    assert all(node.final and node.exit.failure is None for node in network if node.name != victim)


@EVERY_MODE
@pytest.mark.parametrize("compress", [None, "changes"])
def test_a_node_that_comes_unstuck_rejoins_however_late(mode, compress):
    network = under_way(3, mode, rounds=1000, give_up=2, compress=compress)
    network[0].hang(8)
    network.run(7)
    assert network[1].adoptions[-1]["used"] == ["1", "2"]
    assert network[1].core.absences() == {"0": Reason(Cause.STUCK)}
    assert network.run(3, lambda: network[1].adoptions[-1]["used"] == ["0", "1", "2"])


def test_a_stuck_leader_hands_over_and_still_makes_up_the_majority():
    network = under_way(3, "leader", rounds=200, voters=["0", "1"], give_up=3)
    network[0].hang()
    network.finish()
    assert network.leader().name == "1"
    assert network[1].final == network[2].final is not None


def test_a_stuck_voter_that_alone_holds_the_newest_outcome_passes_it_on():
    network = under_way(3, "leader", rounds=200, voters=["0", "1"])
    network.checkpoint_rate = 0
    network[0].hang()
    network.run(10, lambda: network[1].round > 10)
    network[1].crash()
    network.start().finish()
    assert network[1].final == network[2].final is not None


def test_when_the_only_voter_is_stuck_no_other_node_gets_the_updates_and_all_say_why_they_fail():
    network, links = under_way(3, "leader", voters=["0"]), set()
    network.drops = lambda link, message: isinstance(message, Chunk) and links.add(link)
    network[0].hang()
    network.finish(STUCK_AFTER + network.rules.give_up + 1)
    assert all(node.exit.failure.cause == Cause.VOTERS_STUCK for node in network)
    assert all("0" in link for link in links)


def test_the_only_voter_leads_again_once_it_comes_unstuck():
    network = under_way(3, "leader", voters=["0"])
    network[0].hang(10)
    assert all(node.final for node in network.finish())


@EVERY_MODE
@pytest.mark.parametrize("nodes", [1, 3])
def test_a_run_in_which_every_trainer_is_stuck_ends(mode, nodes):
    network = under_way(nodes, mode)
    for node in network:
        node.hang()
    network.finish(STUCK_AFTER + network.rules.give_up + 1)
    assert all(node.exit.failure and not node.final for node in network)


@EVERY_MODE
def test_the_one_peer_of_a_stuck_node_waits_a_short_while_and_finishes(mode):
    network = under_way(2, mode, give_up=120)
    network[0].hang()
    assert not network.run(30, lambda: network[1].round > 8)
    network.finish(STUCK_AFTER + 5)
    assert network[1].final and network[0].exit.failure
