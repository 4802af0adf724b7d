"""Counts what simulated nodes send: every message, so greetings and heartbeats too, with a daemon's timeouts."""

from support.simulator import Network, ring

ROUNDS = 3


def healthy(nodes, mode, rounds=100):
    """A daemon fetches up to 32 MB of updates at once, which for so small a model is all of them."""
    return Network(nodes, mode, rounds, graph=ring, timeout=5.0, join=15.0, first_chunk=24, buffered=nodes).start()


def messages_until(network, condition):
    """How many are sent from now until the condition has held for every running node."""
    before, pending = network.messages.total(), [node for node in network if node.core]

    def has_held():
        while pending and condition(pending[-1]):
            pending.pop()
        return not pending

    assert network.run(60, has_held)
    return network.messages.total() - before


def follows_in(term):
    return lambda node: (role := node.core.rounds.role())["leader"] is not None and role["term"] == term


def gossip_traffic(nodes, mode="gossip"):
    """Messages a node and round, over a whole short run on a ring."""
    return messages_until(healthy(nodes, mode, ROUNDS), lambda node: node.exit) / nodes / ROUNDS


def leader_traffic(nodes):
    """Messages a node in each part of a run in which all vote and all train."""
    network = healthy(nodes, "leader")
    sent = {"first election": messages_until(network, follows_in(1))}
    sent["round"] = messages_until(network, lambda node: node.round > 1)
    network.leader().crash()
    sent["election after a crash"] = messages_until(network, follows_in(2))
    return {part: count / nodes for part, count in sent.items()}
