"""Metadata that is too long for a header cross after their model."""

import random

import pytest

from covey.protocol import transfer
from covey.protocol.messages import Chunk
from covey.protocol.rounds import Rounds
from covey.protocol.transfer import ATTACHMENT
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

    monkeypatch.setattr(Rounds, "trained", lambda own, data, _, packed: trained(own, data, attachment(data), packed))
    monkeypatch.setattr(Node, "check_feed", check_feed)
    return fed


@pytest.mark.parametrize("mode", ["gossip", "leader"])
@pytest.mark.parametrize(("size", "compress"), [(0, None), (3000, None), (3000, "changes")])
def test_an_attachment_arrives_whole_though_chunks_are_lost(attached, mode, size, compress):
    network, chance = Network(3, mode, rounds=4, size=size, compress=compress, first_chunk=1000), random.Random(0)
    network.drops = lambda link, message: isinstance(message, Chunk) and chance.random() < 0.05
    network.start().finish()
    assert len(attached) == 4 * (9 if mode == "gossip" else 3)


def test_an_attachment_over_the_limit_is_not_fetched(attached, monkeypatch):
    monkeypatch.setattr(transfer, "MAX_ATTACHMENT", 8999)
    network = Network(2, "gossip", rounds=1).start().finish()
    assert [log["reason"] for log in network[0].logs if log["event"] == "dropped"] == [
        "its metadata is malformed or too long"
    ]
    assert sorted(attached) == ["0", "1"]
