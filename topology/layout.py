"""Places a graph's nodes on a page, without chance."""

import math
from collections.abc import Sequence

from .graph import Graph

STRESS_STEPS = 60
MOST_MEAN_DEGREE = 16

Places = dict[str, tuple[float, float]]


def positions(graph: Graph) -> Places:
    """Where to draw each node, with x and y from -1 to 1 and y pointing up."""
    count, degrees = len(graph.names), [len(others) for others in graph.neighbours.values()]
    if count == 1:
        return {graph.names[0]: (0.0, 0.0)}
    if len(graph.components()) != 1:
        return _circle(graph.names)
    if max(degrees) <= 2:
        return _circle(_walk(graph))
    if sum(degrees) / count > min(MOST_MEAN_DEGREE, count / 2):  # so dense that distances tell nothing
        return _circle(graph.names)
    hubs = [name for name in graph.names if len(graph.neighbours[name]) == count - 1]
    if len(hubs) == 1:
        return {hubs[0]: (0.0, 0.0)} | _circle(graph.neighbours[hubs[0]])
    return _by_hops(graph)


def _circle(names: Sequence[str]) -> Places:
    """Clockwise from the top."""
    step = 2 * math.pi / max(1, len(names))
    return {name: (math.sin(index * step), math.cos(index * step)) for index, name in enumerate(names)}


def _walk(graph: Graph) -> list[str]:
    """The nodes of a ring or a chain, from end to end."""
    order = [min(graph.names, key=lambda name: len(graph.neighbours[name]))]
    while len(order) < len(graph.names):
        order.append(next(name for name in graph.neighbours[order[-1]] if name not in order[-2:]))
    return order


def _by_hops(graph: Graph) -> Places:
    """Distances on the page follow hops in the graph: classical scaling, then stress majorisation."""
    import numpy as np

    from .matrices import adjacency, hops

    apart = hops(adjacency(graph)).astype(float)
    squares = apart**2
    values, vectors = np.linalg.eigh((squares.mean(0) + squares.mean(1)[:, None] - squares.mean() - squares) / 2)
    # The circle parts nodes that scaling puts in one spot, such as the leaves of one branch.
    points = vectors[:, [-1, -2]] * np.sqrt(values[[-1, -2]].clip(0)) + 0.2 * np.array([*_circle(graph.names).values()])
    pull = np.divide(1, squares, out=np.zeros_like(apart), where=apart > 0)
    inverse = np.linalg.inv(np.diag(pull.sum(1)) - pull + 1 / len(apart))
    for _ in range(STRESS_STEPS):
        x, y = points.T
        push = pull * apart / np.sqrt((x - x[:, None]) ** 2 + (y - y[:, None]) ** 2 + 1e-12)
        points = inverse @ (push.sum(1)[:, None] * points - push @ points)

    points -= (points.max(0) + points.min(0)) / 2
    points /= np.abs(points).max()
    return {name: (float(x), float(y)) for name, (x, y) in zip(graph.names, points, strict=True)}
