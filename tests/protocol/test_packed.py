"""Which form of a model crosses in a compressed run. The simulator itself checks every base."""

import pytest

from covey.protocol.messages import Chunk
from support.simulator import Codec, Network, full, ring

WHOLE, PACKED = 4000, Codec.size


def network_of(nodes, mode="gossip", compress="changes", **settings):
    return Network(nodes, mode, compress=compress, size=WHOLE, first_chunk=WHOLE, **settings)


def wholes(network):
    """Where the packed models of a run come to less than one whole."""
    return network.payload // WHOLE


@pytest.mark.parametrize("compress", ["models", "changes"])
@pytest.mark.parametrize(("mode", "crossings"), [("gossip", 4 * 3), ("leader", 2 * 3)])
def test_a_healthy_run_sends_only_packed_models_and_ends_as_if_it_had_sent_them_whole(mode, crossings, compress):
    network = network_of(4, mode, compress, rounds=6).start().finish()
    assert network.payload == 6 * crossings * PACKED
    assert network.finals == network_of(4, mode, None, rounds=6).start().finish().finals


def test_clients_that_sit_a_round_out_and_a_new_leader_need_no_whole_model():
    network = network_of(5, "leader", rounds=8, sample=2, rotate_every=1).start().finish()
    assert len({adoption["leader"] for adoption in network[0].adoptions}) == 5
    assert wholes(network) == 0


@pytest.mark.parametrize(("compress", "expected"), [("changes", 2 * 2), ("models", 0)])
def test_a_new_edge_costs_one_whole_model_each_way_only_where_changes_cross(compress, expected):
    network = network_of(4, compress=compress, rounds=12, graph=ring).start()
    network.run(5, lambda: network[0].round == 4)
    network.swap(full, 0)
    network.finish()
    assert network[0].adoptions[-1]["used"] == list("0123")
    assert wholes(network) == expected


def test_a_neighbour_that_was_skipped_is_fetched_whole_once():
    network = network_of(3, rounds=12).start()
    network[0].shuns = frozenset("1")
    network.run(5, lambda: network[0].round == 5)
    network[0].shuns = frozenset()
    assert wholes(network.finish()) == 1


@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
def test_a_node_that_comes_back_needs_whole_models_only_at_first(mode):
    network = network_of(3, mode, rounds=60, voters=["0"]).start()
    network.run(5, lambda: network[0].round == 3)
    network[2].crash()
    network.run(5, lambda: network[0].round == 10)
    network.start().run(5, lambda: network[0].round == 30)
    at_first = wholes(network)
    assert wholes(network.finish()) == at_first > 0
    assert any("2" in adoption["used"] for adoption in network[0].adoptions[30:])


def test_a_malformed_packed_model_is_dropped_with_a_reason_and_fetched_whole():
    network = network_of(2, rounds=3)
    network[1].codec.pack = lambda model, base: memoryview(bytes(PACKED))
    network.start().finish()
    reasons = [entry["reason"] for entry in network[0].logs if entry["event"] == "dropped"]
    assert reasons == ["its compressed form is malformed (it is blank), so it is fetched whole"] * 3
    assert all(adoption["used"] == ["0", "1"] for adoption in network[0].adoptions)


def test_a_sender_that_restarts_without_the_packed_form_still_gets_its_update_across():
    network = network_of(2, rounds=1)
    network.drops = lambda link, message: link == ("1", "0") and isinstance(message, Chunk)
    network.start().run(0.3)
    network[1].stop()
    network.drops = None
    network.start().finish()
    assert network[0].adoptions[0]["used"] == ["0", "1"]


def test_async_nodes_that_could_outrun_their_links_send_each_change_once_and_mix_throughout():
    network = network_of(3, "async", rounds=30)
    network.delay = 0.15
    network.start().finish()
    assert wholes(network) == 0
    assert 6 * 27 <= network.payload / PACKED <= 6 * 30
    assert all(len(adoption["used"]) > 1 for node in network for adoption in node.adoptions)


def test_async_nodes_that_send_changes_do_not_wait_for_a_slow_trainer():
    network = network_of(3, "async", rounds=30)
    network[2].train_time = 100
    assert network.start().run(30 * 2 * network[0].train_time, lambda: network[0].final)


def test_an_async_neighbour_that_fetches_nothing_does_not_keep_new_models_from_the_others():
    network = network_of(3, "async", rounds=40)
    network[0].shuns = frozenset("12")
    network.start().finish()
    assert sum(adoption["used"] == list("012") for adoption in network[1].adoptions) > 30


def test_a_leader_holds_no_more_models_for_more_clients():
    network = network_of(32, "leader", rounds=3, voters=["0"])
    network.buffer_limit = 8
    assert len(network.start().finish().finals) == 1
