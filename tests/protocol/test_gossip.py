import itertools

import pytest

from covey.protocol.messages import Chunk, Setup, Status
from covey.protocol.reasons import Cause, Reason
from support.simulator import Network, full, ring, shifting_ring


def used(node):
    return [adoption["used"] for adoption in node.adoptions]


def finals(network):
    return [node.final for node in network]


def logged(node, event):
    return [entry for entry in node.logs if entry["event"] == event]


@pytest.mark.parametrize("graph", [full, ring, shifting_ring])
def test_delays_and_training_speeds_do_not_change_the_result(graph):
    results = []
    for seed in range(4):
        network = Network(6, rounds=6, seed=seed, graph=graph)
        network.delay = 0.03 * seed
        for node in network:
            node.train_time = network.random.choice([0.01, 0.4, 2])
        results.append(finals(network.start().finish()))
    assert all(result == results[0] and all(result) for result in results)


def test_a_healthy_round_sends_each_model_once_along_each_edge():
    network = Network(5, rounds=7, graph=ring).start().finish()
    assert network.payload == 7 * 10 * network.size


def test_a_silent_peer_is_passed_over_by_the_timer_alone():
    network = Network(3, rounds=30).start()
    network.run(5, lambda: network[0].round == 3)
    network.partition([2])
    began = network.now
    assert network.run(5, lambda: used(network[0])[-1] == ["0", "1"])
    assert network.now - began < 1.5 * network.rules.timeout


def test_a_closed_connection_is_noticed_well_before_the_timeout():
    network = Network(3, rounds=30, timeout=20).start()
    network.run(5, lambda: network[0].round == 3)
    network[2].crash()
    assert network.run(1, lambda: used(network[0])[-1] == ["0", "1"])


def test_a_node_that_was_cut_off_is_used_again():
    network = Network(4, rounds=100).start()
    network[3].train_time = 0.2
    network.run(1)
    network.partition([3])
    network.run(3)
    assert used(network[0])[-1] == ["0", "1", "2"]
    network.heal()
    network.finish()
    assert used(network[0])[-1] == ["0", "1", "2", "3"]


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_a_node_that_trains_for_ten_timeouts_is_never_suspected(mode):
    network = Network(3, mode, rounds=2)
    network[0].train_time = network[2].train_time = 20
    network.start().finish()
    assert not any(logged(node, "peer") for node in network)
    assert used(network[1]) == [["0", "1", "2"]] * 2
    assert len(network.leaders) <= 1


def test_a_node_that_was_frozen_blames_nobody():
    network = Network(3, rounds=300).start()
    network.run(1)
    network[1].frozen_until = network.now + 4
    network.finish()
    assert not logged(network[1], "peer")
    assert logged(network[1], "catch-up")
    assert used(network[0])[-1] == ["0", "1", "2"]


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_a_model_that_takes_many_timeouts_to_cross_kills_no_link(mode):
    network = Network(3, mode, rounds=2, size=300_000, first_chunk=4096)
    network.bandwidth = 40_000
    network.start().finish()
    assert network.now > 10 * network.rules.timeout
    assert not any(logged(node, "peer") or logged(node, "dropped") for node in network)
    assert network.payload == (12 if mode == "gossip" else 8) * network.size


def test_chunks_grow_on_a_fast_link():
    network = Network(2, rounds=3, size=1_000_000, first_chunk=4096).start().finish()
    assert network.messages["0"] < 100


def test_a_transfer_that_stalls_is_dropped():
    network = Network(3, rounds=1)
    network.drops = lambda link, message: link == ("2", "0") and isinstance(message, Chunk) and message.offset > 0
    network.start().finish()
    assert used(network[0]) == [["0", "1"]]
    assert [(entry["sender"], entry["reason"]) for entry in logged(network[0], "dropped")] == [
        ("2", "its transfer stalled")
    ]


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_losing_any_one_message_changes_nothing(mode):
    clean = Network(3, mode, rounds=2, first_chunk=12).start().finish()
    for lost in range(clean.messages.total()):
        network, sent = Network(3, mode, rounds=2, first_chunk=12), itertools.count()
        network.drops = lambda link, message: next(sent) == lost  # noqa: B023
        assert finals(network.start().finish()) == finals(clean)
        assert all(node.exit.failure is None for node in network)


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_doubled_messages_change_nothing(mode):
    network = Network(4, mode)
    network.duplicates = 1
    assert finals(network.start().finish()) == finals(Network(4, mode).start().finish())


@pytest.mark.parametrize("mode", ["gossip", "leader"])
@pytest.mark.parametrize("graph", [full, shifting_ring])
def test_stopping_at_any_moment_and_resuming_changes_nothing(mode, graph):
    straight = Network(4, mode, graph=graph).start().finish()
    for moment in range(50):
        network = Network(4, mode, seed=moment, graph=graph).start()
        network.run(straight.now * moment / 50)
        for node in network:
            node.stop()
        assert finals(network.start().finish()) == finals(straight)


@pytest.mark.parametrize("mode", ["gossip", "leader"])
@pytest.mark.parametrize("moment", range(12))
def test_a_returning_node_contributes_within_two_rounds(mode, moment):
    network = Network(4, mode, rounds=200, seed=moment).start()
    network.run(0.5)
    network[3].crash()
    network.run(2 + moment * 0.01)
    network[3].start()
    network.run(5, lambda: not network[0].core.absences())
    returned_in = network[0].round
    assert network.run(5, lambda: "3" in used(network[0])[-1])
    assert network[0].adoptions[-1]["round"] <= returned_in + 2


def test_one_node_far_ahead_does_not_make_the_others_skip_rounds():
    network = Network(4, rounds=60).start()
    network.run(0.3)
    for name in "012":
        network[name].train_time = 0.5
    network.partition([3])
    network.run(3)
    network.heal()
    network.finish()
    assert [adoption["round"] for adoption in network[0].adoptions] == list(range(1, 61))


def test_a_straggler_is_left_behind_at_the_deadline():
    network = Network(3, rounds=10, deadline=0.5)
    network[2].train_time = 30
    network.start().run(10)
    assert used(network[0]) == [["0", "1"]] * 10


def test_nodes_wait_for_one_that_is_started_late():
    network = Network(3, join=60)
    network[0].start()
    network[1].start()
    network.run(30)
    assert network[0].core.rounds.waiting() == {"2": Reason(Cause.NO_ANSWER_YET)}
    assert finals(network.start().finish()) == finals(Network(3).start().finish())


def test_a_node_that_nobody_answers_gives_up_and_does_not_train_alone():
    network = Network(3, give_up=5)
    network[0].start()
    network.finish()
    assert not network[0].trainings
    assert "1: it never answered; 2: it never answered" in str(network[0].exit.failure)


@pytest.mark.parametrize(
    ("setup", "cause", "reason"),
    [
        (Setup("b"), Cause.OTHER_RUN, "it belongs to another run"),
        (Setup("a", model={"tensor w": "[3]"}), Cause.OTHER_MODEL, "tensor w is [3] there and absent here"),
        (Setup("a", {"lr": "1"}, model={"tensor w": "[3]"}), Cause.OTHER_SETTINGS, "lr is 1 there and absent here; t"),
        (Setup("a", encoding={"columns": "1f"}), Cause.OTHER_SETTINGS, "encoding.json differ in columns"),
        (Setup("a", frozen={"w": "1f"}), Cause.OTHER_MODEL, "its frozen weights are not this node's (w)"),
    ],
)
def test_a_mismatched_peer_is_refused_by_name_and_fails(setup, cause, reason):
    network = Network(3, join=600)
    network[2].setup = setup
    assert network.start().run(10, lambda: "2" in network[0].core.absences())
    assert network[0].core.absences()["2"].cause == cause
    network.finish(10)
    assert used(network[0])[-1] == ["0", "1"]
    assert reason in logged(network[0], "refused")[0]["reason"]
    assert "refused" in str(network[2].exit.failure)


@pytest.mark.parametrize("encoding", [{}, {"columns": "1f"}])
def test_a_site_without_the_encoding_file_is_told_to_get_it_only_if_its_own_encoding_differs(encoding):
    network = Network(3, join=600)
    network[2].setup = Setup("a", encoding=encoding, has_encoding_file=False)
    network.start().finish(10)
    assert ("this site has no encoding.json" in str(network[2].exit.failure)) == bool(encoding)
    assert ["its site has no encoding.json" in entry["reason"] for entry in logged(network[0], "refused")] == (
        [True] if encoding else []
    )


def test_a_model_of_the_wrong_size_is_dropped_unfetched():
    network = Network(3, rounds=1).start()
    network[2].digest = lambda *parts: memoryview(bytes(network.size + 1))
    network.run(5, lambda: network[0].final)
    assert used(network[0]) == [["0", "1"]]
    assert logged(network[0], "dropped")[0]["reason"] == "it is 25 bytes, not 24"


def test_a_shunned_neighbour_is_not_fetched():
    network = Network(3, rounds=5)
    network[0].shuns = frozenset("2")
    network.start().finish()
    assert used(network[0]) == [["0", "1", "2"]] + [["0", "1"]] * 4
    assert network.payload == (5 * 6 - 4) * network.size


def test_only_neighbours_are_offered_a_model():
    network, offered = Network(5, graph=ring), set()
    network.drops = lambda link, message: isinstance(message, Status) and message.offers and offered.add(link)
    network.start().finish()
    assert {target for source, target in offered if source == "0"} == {"1", "4"}


def test_a_new_graph_spreads_from_one_node_to_all():
    network = Network(6, rounds=40, graph=ring).start()
    network.run(0.5)
    network.swap(full, told=0)
    network.finish()
    assert all(len(used(node)[0]) == 3 and used(node)[-1] == network.names for node in network)


def test_async_nodes_keep_their_pace_beside_one_ten_times_slower():
    def time_to_finish(slow):
        network = Network(4, "async", rounds=50)
        network[3].train_time *= slow
        network.start().finish()
        assert any("3" in names for names in used(network[0])[25:])
        assert slow == 1 or used(network[3])[-1] == network.names
        return network[0].adoptions[-1]["time"]

    assert time_to_finish(10) < time_to_finish(1) / 0.9


def test_async_uses_a_model_only_within_the_staleness_bound():
    network = Network(3, "async", rounds=50, staleness=3)
    network[1].train_time = 1
    network.start().run(10, lambda: network[0].final)
    streaks = [
        len(list(run)) for is_used, run in itertools.groupby("1" in names for names in used(network[0])) if is_used
    ]
    assert max(streaks) == 4


def test_a_returning_async_node_jumps_to_the_current_round():
    network = Network(3, "async", rounds=500).start()
    network.run(0.5)
    network[2].crash()
    network.run(5)
    network[2].start()
    network.run(0.5)
    assert network[2].round > network[0].round - 10


def test_an_async_node_in_rounds_shorter_than_a_tick_still_notices_a_death():
    network = Network(3, "async", rounds=60).start()
    network.run(5, lambda: network[0].round == 3)
    network[2].crash()
    assert network.run(1, lambda: logged(network[0], "peer"))
