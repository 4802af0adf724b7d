"""The named shapes, which networkx makes on the positions 0 to count - 1."""

import math
import random
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..errors import InputError
from ..seeds import derive_seed
from .graph import Graph, quoted
from .redraws import REDRAWS, Pairs

MAX_DRAWS = 100
SHAPES = ("full", "ring", "star", "grid", "regular:K", "erdos:P", "smallworld:K:P")
_FORMS = {form.partition(":")[0]: form for form in SHAPES}


def _pairs(form: str, count: int, rng: random.Random, *values: Any) -> Pairs:
    import networkx as nx  # the full graph, which is the default, does without it

    graph: nx.Graph[int]
    if form == "ring":
        graph = nx.cycle_graph(count)
    elif form == "star":
        graph = nx.star_graph(count - 1)
    elif form == "grid":
        width = math.ceil(math.sqrt(count))
        graph = nx.convert_node_labels_to_integers(nx.grid_2d_graph(width, width)).subgraph(range(count))
    elif form == "erdos:P":
        graph = nx.fast_gnp_random_graph(count, values[0] if 1 - values[0] < 1 else 0, rng)  # it divides by log(1 - P)
    elif form == "smallworld:K:P":
        graph = nx.watts_strogatz_graph(count, values[0], values[1], rng)
    elif (degree := values[0]) == 2:  # the only connected case is one cycle, which few draws give
        graph = nx.cycle_graph(rng.sample(range(count), count))
    elif 2 * degree > count:  # networkx may search very long for a dense regular graph
        graph = nx.complement(nx.random_regular_graph(count - 1 - degree, count, rng))
    else:
        graph = nx.random_regular_graph(degree, count, rng)
    return graph.edges


def _check_degree(form: str, count: int, degree: float) -> None:
    if form == "smallworld:K:P" and (degree % 2 or not 2 <= degree < count):
        raise InputError(f"with {count} nodes, K must be an even number from 2 to {count - 1}")
    if not 2 <= degree < count:
        raise InputError(f"with {count} nodes, K must be from 2 to {count - 1}")
    if degree * count % 2:
        raise InputError(f"{count} nodes cannot each have {degree} neighbours; make K or the number of nodes even")


def is_shape(spec: str) -> bool:
    """Whether this names a shape, rightly written or not. Anything else is a file's path."""
    return _parts(spec)[0] in _FORMS


def build_shape(spec: str, names: Sequence[str], seed: int, redrawn: bool = False) -> Graph:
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
        if "K" in letters:
            _check_degree(form, len(names), arguments[0])
        draw = REDRAWS[form] if redrawn and form in REDRAWS else partial(_pairs, form)
        rng = random.Random(derive_seed(seed, "topology"))
        for _ in range(MAX_DRAWS):
            pairs = draw(len(names), rng, *arguments)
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
