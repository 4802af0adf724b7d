"""Metadata that is too long for a header crosses after its model."""

import random
import tracemalloc
from dataclasses import replace

import pytest

from covey.protocol import transfer
from covey.protocol.bases import Bases
from covey.protocol.effects import Blob
from covey.protocol.messages import MAX_CHUNK, Chunk, Offer, Setup
from covey.protocol.peers import Peers
from covey.protocol.rounds import Rounds
from covey.protocol.rules import Rules, Saved
from covey.protocol.transfer import ATTACHMENT, MAX_ATTACHMENT, Transfers
from support.simulator import Network, Node


@pytest.fixture
def attached(monkeypatch):
    """Each update's metadata is an attachment that follows from its bytes. Lists the updates that were fed."""
    fed, trained = [], Rounds.trained

    def attachment(data):
        return {ATTACHMENT: random.Random(bytes(data)).randbytes(9000)}

    def check_feed(node, name, blob):
        assert blob.metadata == attachment(blob.data)
        fed.append(name)

    monkeypatch.setattr(
        Rounds, "trained", lambda own, sent: trained(own, replace(sent, metadata=attachment(sent.data)))
    )
    monkeypatch.setattr(Node, "check_feed", check_feed)
    return fed


@pytest.mark.parametrize("mode", ["gossip", "leader"])
@pytest.mark.parametrize(("size", "compress"), [(0, None), (3000, None), (3000, "changes")])
def test_an_attachment_arrives_whole_though_chunks_are_lost(attached, mode, size, compress):
    network, chance = Network(3, mode, rounds=4, size=size, compress=compress, first_chunk=1000), random.Random(0)
    network.drops = lambda link, message: isinstance(message, Chunk) and chance.random() < 0.05
    network.start().finish()
    assert len(attached) == 4 * (9 if mode == "gossip" else 3)


def test_an_updates_attachment_over_the_limit_is_not_fetched(attached, monkeypatch):
    monkeypatch.setattr(transfer, "MAX_ATTACHMENT", 8999)
    network = Network(2, "gossip", rounds=1).start().finish()
    assert [log["reason"] for log in network[0].logs if log["event"] == "dropped"] == [
        "its metadata is malformed or too long"
    ]
    assert sorted(attached) == ["0", "1"]


@pytest.mark.parametrize("compress", [None, "changes"])
def test_an_outcomes_attachment_may_be_over_the_limit(monkeypatch, compress):
    state, combined = random.Random(0).randbytes(9000), Rounds.combined
    monkeypatch.setattr(transfer, "MAX_ATTACHMENT", 100)
    monkeypatch.setattr(
        Rounds, "combined", lambda own, made: combined(own, replace(made, metadata={ATTACHMENT: state}))
    )
    network = Network(3, "leader", rounds=1, compress=compress, first_chunk=1000).start().finish()
    assert [node.disk.adopted.metadata for node in network] == [{ATTACHMENT: state}] * 3


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def fetching_outcome(offer):
    peers = Peers(
        "follower", 0, Rules("leader", 1, Setup("a"), offer.size, lambda: memoryview(bytearray(offer.size))), 0.0
    )
    transfers = Transfers(peers, Bases(peers.rules, Saved(Blob(offer, memoryview(b"")))))
    transfers.start("leader", offer, is_outcome=True)
    return peers, transfers


def test_a_claimed_length_takes_no_memory(peak_memory):
    peers, transfers = fetching_outcome(Offer(1, 1, 4))
    transfers.on_chunk(peers["leader"], Chunk(1, 0, {ATTACHMENT: 1 << 60}), b"abcd")
    assert transfers.fetches["leader"].size == 1 << 60
    assert peak_memory() < MAX_CHUNK


def test_a_large_attachment_is_received_without_a_second_copy(request):
    sent = Blob(Offer(1, 1, 4), memoryview(b"abcd"), {ATTACHMENT: random.Random(0).randbytes(2 * MAX_ATTACHMENT + 1)})
    peak_memory = request.getfixturevalue("peak_memory")
    peers, transfers = fetching_outcome(sent.offer)
    leader = Peers("leader", 0, peers.rules, 0.0)
    serving = Transfers(leader, transfers.bases)
    while peers.effects:
        serving.serve(leader["follower"], peers.effects.pop(0).envelope.message, [sent])
        while leader.effects:
            send = leader.effects.pop(0)
            transfers.on_chunk(peers["leader"], send.envelope.message, send.data)
    assert transfers.take("leader").metadata == sent.metadata
    assert peak_memory() < 1.2 * len(sent.metadata[ATTACHMENT])
