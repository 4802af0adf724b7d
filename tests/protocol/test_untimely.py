"""Messages and nodes that come too early, too late, twice or never."""

import itertools

import pytest

from covey.protocol.messages import Chunk, Gone, Status, Want
from support.simulator import Network, ring

IN_STEP = pytest.mark.parametrize("mode", ["gossip", "leader"])


def finals(network):
    return [node.final for node in network]


@IN_STEP
def test_a_round_closes_by_the_timer_when_no_message_arrives_at_all(mode):
    network = Network(2, mode, voters=["0"], timeout=20, deadline=2)
    network[1].train_time = 1000
    network.start().run(1)
    network.partition([1])
    assert not network[0].adoptions
    assert network.run(2, lambda: network[0].adoptions)
    assert network[0].adoptions[0]["used"] == ["0"]


def test_every_start_order_gives_one_federation_in_gossip():
    expected = finals(Network(4).start().finish())
    for seed, order in enumerate(itertools.permutations("0123")):
        network = Network(4, seed=seed, join=60)
        for name in order:
            network[name].start()
            network.run(network.random.choice([0, 0.01, 0.3, 2]))
        assert finals(network.finish()) == expected


def test_an_early_update_waits_for_its_round_and_its_sender_gets_only_so_far_ahead():
    network, earliness = Network(6, rounds=8, graph=ring), set()
    network[0].train_time = 3

    def note(link, message):
        if isinstance(message, Status):
            earliness.update(offer.round - network[link[1]].round for offer in message.offers)

    network.drops = note
    network.start().finish()
    assert max(earliness) == 1
    assert finals(network) == finals(Network(6, rounds=8, graph=ring).start().finish())


@IN_STEP
def test_every_message_coming_again_rounds_later_changes_nothing(mode):
    clean, network = Network(3, mode, rounds=12).start().finish(), Network(3, mode, rounds=12)
    send = network.send

    def send_again_later(node, message):
        send(node, message)
        network.at(network.now + clean.now / 4, lambda: send(node, message))

    network.send = send_again_later
    assert finals(network.start().finish()) == finals(clean)


@IN_STEP
def test_an_update_that_misses_its_round_is_logged_and_never_used(mode):
    network = Network(3, mode, rounds=6, deadline=0.5)
    network[2].train_time = 2
    network.start().finish()
    assert 1 in network[2].trainings
    assert all(adoption["used"] == ["0", "1"] for adoption in network[0].adoptions)
    assert [entry["peer"] for entry in network[0].logs if entry["event"] == "straggler"] == ["2"] * 6


@IN_STEP
@pytest.mark.parametrize("moment", range(12))
def test_a_newcomer_takes_the_finished_model_and_contributes_within_two_rounds(mode, moment):
    network = Network(4, mode, rounds=200, seed=moment, join=0.5)
    for name in "012":
        network[name].start()
    network.run(2 + moment * 0.01)
    network[3].start()
    network.run(5, lambda: not network[0].core.absences())
    joined_in = network[0].round
    assert network.run(5, lambda: "3" in network[0].adoptions[-1]["used"])
    assert network[0].adoptions[-1]["round"] <= joined_in + 2
    assert network[3].trainings[0] >= joined_in > 5
    assert mode == "gossip" or network[3].adoptions[0]["model"] in [each["model"] for each in network[0].adoptions]


@IN_STEP
def test_a_receiver_that_restarts_in_the_middle_of_a_transfer_ends_with_the_same_model(mode):
    settings = {"rounds": 1, "size": 300_000, "first_chunk": 4096, "voters": ["0"], "timeout": 5}
    network = Network(3, mode, **settings)
    network.bandwidth = 1e6
    assert network.start().run(5, lambda: network.payload > network.size / 2)
    assert not network[0].adoptions
    network[0].crash()
    network.start().finish()
    assert finals(network) == finals(Network(3, mode, **settings).start().finish())


@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
@pytest.mark.parametrize("victim", "0123")
def test_the_others_finish_whichever_node_is_gone_for_good(mode, victim):
    network = Network(4, mode, rounds=30, graph=ring).start()
    network.run(0.5)
    network[victim].crash()
    network.finish(10)
    assert all(node.final and node.exit.failure is None for node in network if node.name != victim)


def test_a_follower_does_not_keep_asking_for_an_outcome_that_is_gone():
    network, late, refusals = Network(3, "leader", rounds=100, voters=["0"], timeout=5, deadline=0.2), [], []
    send = network.send

    def delay_the_first_request(node, effect):
        """Node 2 asks for an outcome only after the leader has replaced it, and hears of no newer one."""
        link, message = (node.name, effect.to), effect.envelope.message
        if link == ("2", "0") and isinstance(message, Want) and not late:
            late.append(effect)
            network.at(network.now + 1, lambda: send(node, effect))
        elif not (link == ("0", "2") and isinstance(message, Status) and late):
            refusals.extend([message] * isinstance(message, Gone))
            send(node, effect)

    network.send = delay_the_first_request
    network.start().run(3)
    assert len(refusals) == 1
    network.send = send
    assert network.finish()[2].final


def test_a_follower_asks_again_for_an_outcome_whose_transfer_stalled():
    network = Network(2, "leader", rounds=1, voters=["0"])
    network.drops = lambda link, message: link == ("0", "1") and isinstance(message, Chunk)
    assert network.start().run(10, lambda: any(entry["event"] == "dropped" for entry in network[1].logs))
    network.drops = None
    assert network.finish(10)[1].final


def left_behind_by_a_graph_that_changes():
    """Node 2 crashed early. Its one neighbour then was node 0, and in the last round it has none."""

    def graph(names, name, round):
        return {"0": "12", "1": "0", "2": "0"}[name] if round < 8 else {"0": "1", "1": "0", "2": ""}[name]

    network = Network(3, rounds=8, graph=graph).start()
    network.run(5, lambda: network[2].round == 2)
    network[2].crash()
    return network.finish()


def test_finished_nodes_that_are_resumed_stay_for_one_that_is_no_neighbour_in_the_last_round():
    network = left_behind_by_a_graph_that_changes()
    network[0].start()
    network[1].start()
    network.run(0.5)
    network[2].start()
    network.finish()
    assert network[2].final and network[2].exit.failure is None


def test_a_resumed_node_goes_on_once_any_member_answers_even_if_no_neighbour_does():
    network = left_behind_by_a_graph_that_changes()
    network[1].start()
    network[2].start()
    network.finish()
    assert network[2].final and network[2].exit.failure is None
