"""The random shapes as `gossip.redraw_every` draws them, each as edges between the positions 0 to count - 1.

A run's first graph is stored, but each node works out a redrawn one for itself. So these cannot come from networkx,
whose draws may differ between the hosts' releases of it. To change them would change the graphs of stored runs.
"""

import math
import random
from collections.abc import Callable, Iterable
from itertools import combinations, islice

SWAPS_PER_EDGE = 10
MAX_SWAPS = 300_000

Pairs = Iterable[tuple[int, int]]


def _regular(count: int, rng: random.Random, degree: int) -> Pairs:
    order = rng.sample(range(count), count)
    edges = _lattice(count, degree) + [(index, index + count // 2) for index in range(degree % 2 * count // 2)]
    edges = [(order[one], order[other]) for one, other in edges]
    if degree == 2:  # the only connected case is one cycle, which swaps would split
        return edges
    linked = _linked(count, edges)
    for _ in range(min(SWAPS_PER_EDGE * len(edges), MAX_SWAPS)):  # two edges trade ends, so the degrees stay
        first, second = rng.randrange(len(edges)), rng.randrange(len(edges))
        (a, b), (c, d) = edges[first], edges[second][:: rng.choice((1, -1))]
        if a != d and c != b and d not in linked[a] and b not in linked[c]:
            for node, old, new in ((a, b, d), (b, a, c), (c, d, b), (d, c, a)):
                linked[node] ^= {old, new}
            edges[first], edges[second] = (a, d), (c, b)
    return edges


def _erdos(count: int, rng: random.Random, chance: float) -> Pairs:
    pairs = combinations(range(count), 2)
    if chance == 1:
        yield from pairs
    while 0 < chance < 1:  # one draw for each edge, of how many pairs to pass over, is far fewer than one for each pair
        gap = int(min(count**2, math.log1p(-rng.random()) / math.log1p(-chance)))
        if not (pair := next(islice(pairs, gap, None), None)):
            return
        yield pair


def _smallworld(count: int, rng: random.Random, degree: int, chance: float) -> Pairs:
    edges = _lattice(count, degree)
    linked = _linked(count, edges)
    for one, old in edges:
        new = old
        if rng.random() < chance and len(linked[one]) < count - 1:
            while new == one or new in linked[one]:
                new = rng.randrange(count)
            linked[one] ^= {old, new}
            linked[old].remove(one)
            linked[new].add(one)
        yield one, new


def _lattice(count: int, degree: int) -> list[tuple[int, int]]:
    """A ring in which each node reaches degree // 2 steps to either side."""
    return [(index, (index + step) % count) for step in range(1, degree // 2 + 1) for index in range(count)]


def _linked(count: int, edges: Pairs) -> list[set[int]]:
    linked: list[set[int]] = [set() for _ in range(count)]
    for one, other in edges:
        linked[one].add(other)
        linked[other].add(one)
    return linked


REDRAWS: dict[str, Callable[..., Pairs]] = {"regular:K": _regular, "erdos:P": _erdos, "smallworld:K:P": _smallworld}
