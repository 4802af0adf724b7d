"""The named shapes. Each is a set of edges between the positions 0 to count - 1.

The random ones are drawn here and not by networkx, whose import would nearly double the time of `covey topology show`,
and so that a seed gives the same graph whichever release of it a host has.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, islice

from ..errors import InputError
from ..seeds import derive_seed
from .graph import Graph, quoted

MAX_DRAWS = 100
SWAPS_PER_EDGE = 10
MAX_SWAPS = 300_000

Pairs = Iterable[tuple[int, int]]


def _ring(count: int, rng: random.Random) -> Pairs:
    return _lattice(count, 2)


def _star(count: int, rng: random.Random) -> Pairs:
    return ((0, index) for index in range(1, count))


def _grid(count: int, rng: random.Random) -> Pairs:
    width = math.ceil(math.sqrt(count))
    yield from ((index - 1, index) for index in range(count) if index % width)
    yield from ((index - width, index) for index in range(width, count))


def _regular(count: int, rng: random.Random, degree: int) -> Pairs:
    if not 2 <= degree < count:
        raise InputError(f"with {count} nodes, K must be from 2 to {count - 1}")
    if degree * count % 2:
        raise InputError(f"{count} nodes cannot each have {degree} neighbours; make K or the number of nodes even")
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
    if degree % 2 or not 2 <= degree < count:
        raise InputError(f"with {count} nodes, K must be an even number from 2 to {count - 1}")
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


_PAIRS: dict[str, Callable[..., Pairs]] = {
    "ring": _ring,
    "star": _star,
    "grid": _grid,
    "regular:K": _regular,
    "erdos:P": _erdos,
    "smallworld:K:P": _smallworld,
}
SHAPES = ("full", *_PAIRS)
_FORMS = {form.partition(":")[0]: form for form in SHAPES}


def is_shape(spec: str) -> bool:
    """Whether this names a shape, rightly written or not. Anything else is a file's path."""
    return _parts(spec)[0] in _FORMS


def build_shape(spec: str, names: Sequence[str], seed: int) -> Graph:
    """The shape with these names laid on it in order. A random one is drawn again until it is connected."""
    word, *values = _parts(spec)
    form = _FORMS[word]
    letters = form.split(":")[1:]
    try:
        if len(values) != len(letters):
            raise InputError(f"write it as {form}")
        arguments = [
            _whole(text) if letter == "K" else _chance(text) for letter, text in zip(letters, values, strict=True)
        ]
        if form == "full" or len(names) <= 2:  # on so few nodes there is no other connected graph
            return Graph.full(names)
        rng = random.Random(derive_seed(seed, "topology"))
        for _ in range(MAX_DRAWS):
            pairs = _PAIRS[form](len(names), rng, *arguments)
            graph = Graph.from_edges(names, ((names[one], names[other]) for one, other in pairs))
            if len(graph.components()) == 1:
                return graph
        raise InputError(f"none of {MAX_DRAWS} draws connected all {len(names)} nodes; raise {letters[0]}")
    except InputError as error:
        raise InputError(f"topology {quoted(spec)}: {error}") from None


def _parts(spec: str) -> list[str]:
    return [part.strip() for part in spec.lower().split(":")]


def _whole(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise InputError("K is the number of neighbours; give a whole number such as 4")
    return int(text)


def _chance(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise InputError("P is a probability; give a number from 0 to 1, such as 0.3")
