import itertools

import pytest

from covey.protocol.effects import RecordVote
from covey.protocol.messages import Chunk, Status
from support.simulator import Network, ring


def led(nodes, rounds=4, **settings):
    return Network(nodes, "leader", rounds, **settings)


def column(node, key):
    return [adoption[key] for adoption in node.adoptions]


def test_every_start_order_gives_one_leader_and_the_same_model():
    expected = led(4).start().finish().finals
    for seed, order in enumerate(itertools.permutations("0123")):
        network = led(4, seed=seed, join=60)
        for name in order:
            network[name].start()
            network.run(network.random.choice([0, 0.01, 0.3, 2]))
        assert network.finish().finals == expected
        assert len(network.leaders) == 1


@pytest.mark.parametrize("moment", range(40))
def test_a_leader_killed_at_any_moment_costs_at_most_the_round_in_flight(moment):
    network = led(5, rounds=8, seed=moment, timeout=5).start()
    network.run(5, lambda: network[1].round == 3)
    network.run(moment * 0.003)
    old = network.leader()
    old.crash()
    killed_at, reached = network.now, max(node.round for node in network)
    assert network.run(2, lambda: network[1].round > reached + 1), network.now - killed_at
    network.finish()
    for node in network:
        assert node.trainings == sorted(set(node.trainings))
        assert column(node, "model")[: len(old.adoptions)] == column(old, "model") or len(node.adoptions) < 8


def test_a_leader_on_the_minority_side_steps_down_and_the_run_heals_into_one_model():
    network = led(5, rounds=100).start()
    network.run(1)
    old = network.leader()
    network.partition([old.name, 4])
    network.run(0.1)
    stuck_at = old.round
    network.run(4)
    assert old.round == stuck_at
    assert old.core.rounds.role()["leader"] is None
    assert network[2].round > stuck_at + 5
    terms = len(network.leaders)
    network.heal()
    network.finish()
    assert {node.final for node in network} == network.finals
    assert len(network.leaders) == terms


def test_a_node_that_cannot_hear_the_leader_does_not_depose_it():
    network = led(4, rounds=200).start()
    network.run(1)
    network.cut.add((network.leader().name, "3"))
    network.run(8)
    assert len(network.leaders) == 1


def test_without_a_majority_a_node_says_whom_it_lacks_and_gives_up():
    network = led(3, rounds=100, give_up=5).start()
    network.run(1)
    network[0].crash()
    network[1].crash()
    network.run(4)
    assert set(network[2].core.rounds.waiting()) == {"0", "1"}
    network.finish(3)
    assert str(network[2].exit.failure).startswith(
        "gave up after 5 s: cannot elect a leader: 1 of 3 voters can be reached, and it takes 2 (0: "
    )


def test_a_single_voter_is_a_fixed_leader_that_is_waited_for():
    network = led(3, rounds=30, voters=["2"]).start()
    network.run(1)
    network[2].crash()
    network.run(5)
    network.start().finish()
    assert set(network.leaders.values()) == {"2"}
    assert all(node.final for node in network)


def test_a_node_that_no_leader_reaches_gets_the_new_plan_from_another_voter():
    network = led(3, rounds=1000, voters=["0", "1"])
    network.cut = {("0", "2"), ("2", "0")}
    network.start().run(1)
    assert network.leader().name == "0"
    network.swap(ring, told=0)
    assert network.run(5, lambda: network[2].core.rounds.plan.version == 1)


def test_a_voter_that_stops_probing_is_not_suspected_by_those_that_it_asked():
    network = led(3, rounds=1000)
    network.cut = {("0", "2"), ("2", "0")}
    network.start().run(2)
    assert network.leader().name == "0"
    network.cut.add(("1", "2"))  # so that its last probes acknowledge nothing new
    network.run(0.4)
    network.heal()
    network.cut.add(("1", "2"))
    network.run(3)
    assert network[2].adoptions
    assert not [log for log in network[1].logs if log["event"] == "peer"]


def test_the_sample_follows_from_the_seed_and_only_the_sampled_train():
    one, other = (led(6, rounds=8, sample=2, seed=seed).start().finish() for seed in (1, 2))
    samples = column(one[0], "used")
    assert samples == column(other[0], "used")
    assert {len(sample) for sample in samples} == {2}
    assert len(set(map(tuple, samples))) > 3
    for node in one:
        assert node.trainings == [round for round, sample in enumerate(samples, 1) if node.name in sample]
        assert column(node, "round") == list(range(1, 9))


def test_the_deadline_closes_a_round_without_stragglers_but_not_without_a_quorum():
    def first_round(quorum):
        network = led(4, deadline=0.5, quorum=quorum)
        network[2].train_time, network[3].train_time = 4, 40
        network.start().run(30, lambda: network[0].adoptions)
        return network[0].adoptions[0]["used"]

    assert first_round(quorum=1) == ["0", "1"]
    assert first_round(quorum=3) == ["0", "1", "2"]


def test_a_quorum_that_is_lost_holds_the_round_until_it_is_back():
    network = led(3, rounds=30, quorum=3).start()
    network.run(0.5)
    network[2].crash()
    network.run(5)
    assert "2" in network.leader().core.rounds.waiting()
    network.start().finish()
    assert column(network[0], "used") == [["0", "1", "2"]] * 30


def test_rotation_hands_the_lead_on_without_changing_the_result():
    network = led(3, rounds=8, rotate_every=2).start().finish()
    assert column(network[0], "leader") == list("00112200")
    assert network.finals == led(3, rounds=8).start().finish().finals


def test_updates_go_to_the_leader_alone():
    network, links = led(4), set()
    network.drops = lambda link, message: (
        (isinstance(message, Chunk) or (isinstance(message, Status) and message.offers)) and links.add(link)
    )
    network.start().finish()
    assert all(network.leader().name in link for link in links)


def test_the_leader_holds_few_updates_however_many_nodes_there_are():
    network = led(32, rounds=2)
    network.buffer_limit = 6
    network[1].train_time = 1
    assert all(node.final for node in network.start().finish())


def test_a_term_from_the_end_of_the_numbers_is_not_taken_up():
    network = led(3, rounds=40, voters=["0", "1"])
    network[2].vote = RecordVote(2**63 - 1, None)
    network.start().run(20, lambda: network[0].final)
    assert network[0].final
    assert network[0].vote.term < 10
