"""Seeded storms for the simulator.

`python tests/support/fault_schedules.py FIRST LAST [models|changes]` runs a range of them, compressed if so asked.
"""

import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from covey.protocol.effects import Blob
from covey.protocol.messages import Offer
from covey.protocol.rules import Saved
from support.simulator import Network, full, ring, shifting_ring

RECOVERY = 15.0
"""Seconds of calm, with a failure timeout of 1, in which every node must finish a round."""
FAULTS = ["noise", "partition", "one-way", "crash", "crash", "start", "start", "freeze", "hang", "hang", "all", "swap"]


def build(seed, compress):
    pick = random.Random(seed)
    nodes, mode = pick.choice([2, 3, 3, 4, 5]), pick.choice(["leader", "leader", "leader", "gossip", "gossip", "async"])
    network = Network(
        nodes,
        mode,
        rounds=pick.choice([1, 2, 4, 8]),
        seed=seed,
        graph=pick.choice([full, ring, shifting_ring]),
        voters=pick.choice([None, None, None, ["0"], ["0", "1", "2"][:nodes]]),
        sample=pick.choice([nodes, 2]),
        quorum=pick.choice([1, 2]),
        deadline=pick.choice([None, None, 0.5]),
        rotate_every=pick.choice([0, 0, 1, 3]),
        buffered=pick.choice([2, 8]),
        first_chunk=pick.choice([3, 24]),
        compress=compress,
    )
    for node in network:
        node.train_time = pick.choice([0.05, 0.3, 0.6])
    if compress:
        network.spoiling = pick.choice([0, 0, 0.2])
        for node in network:
            node.shuns = frozenset(pick.sample(network.names, pick.choice([0, 0, 1])))
        if pick.random() < 0.3:
            network[0].disk = Saved(Blob(Offer(1, 0, network.size), memoryview(b"x" * network.size), {"counted": []}))
    return network


def strike(network):
    pick = network.random
    node = network.leader() if network.leaders and pick.random() < 0.5 else pick.choice(list(network))
    match pick.choice(FAULTS):
        case "noise":
            network.loss, network.duplicates = pick.uniform(0, 0.3), pick.uniform(0, 0.2)
            network.reordering, network.delay = pick.uniform(0, 0.1), pick.uniform(0, 0.15)
        case "partition":
            network.cut = set()
            network.partition([node.name, *pick.sample(network.names, pick.randint(0, 1))])
        case "one-way":
            network.cut |= {tuple(pick.sample(network.names, 2)) for _ in range(pick.randint(1, 3))}
        case "crash":
            node.crash()
            if pick.random() < 0.5:
                node.start()
        case "start":
            network.start()
        case "freeze":
            node.frozen_until = network.now + pick.uniform(0.1, 2)
        case "hang":
            node.hang(pick.choice([pick.uniform(1, 4), float("inf")]))
        case "all":
            for each in network:
                each.crash()
            network.start()
        case "swap" if node.core:
            network.swap(pick.choice([full, ring]), node.name)


def progressed(before):
    return all(len(node.adoptions) > count or node.round > node.network.rules.rounds for node, count in before.items())


def calm(network):
    """Heal, and see each node finish a round. As an operator would, bring back whoever has exited."""
    network.heal()
    for node in network:
        node.hang(0)
    before = {node: len(node.adoptions) for node in network}

    network.start()
    if not network.run(RECOVERY / 3, lambda: progressed(before)):
        network.start()  # the finished may have left just as the network healed
        assert network.run(RECOVERY, lambda: progressed(before)), f"no progress after healing: {network.describe()}"


def outlast_hangs(network):
    """On a healed network, trainers that hang for good keep no other node from finishing a round."""
    network.heal()
    network.start().run(0.1)
    before = {node: len(node.adoptions) for node in network if node.hangs_until < float("inf")}
    if 2 <= len(before) < len(network.names) and any(node.name in network.voters for node in before):
        # The finished may leave before one that was cut off is back, which is `calm`'s to mend.
        goes_on = lambda: progressed(before) or any(node.round > network.rules.rounds for node in before)  # noqa: E731
        assert network.run(RECOVERY + network.rules.give_up, goes_on), f"held up by a hang: {network.describe()}"


def run_schedule(seed, compress=None):
    network = build(seed, compress).start()
    pick = network.random
    for _ in range(2):
        for _ in range(pick.randint(1, 5)):
            network.run(pick.expovariate(1.5))
            strike(network)
        network.run(pick.uniform(0, 2))
        outlast_hangs(network)
        calm(network)
    while not all(node.round > network.rules.rounds for node in network):
        calm(network)
    network.finish(RECOVERY)
    assert all(node.final for node in network)


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:3])
    for seed in range(first, last):
        try:
            run_schedule(seed, *sys.argv[3:])
        except AssertionError as error:
            sys.exit(f"seed {seed}: {error}")
    print(f"{last - first} schedules passed")
