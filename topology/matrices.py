"""A graph's figures that take all pairs of nodes to work out. Rows and columns are in the order of `graph.names`."""

import numpy as np
from numpy.typing import NDArray

from .graph import Graph


def adjacency(graph: Graph) -> NDArray[np.bool_]:
    position = {name: index for index, name in enumerate(graph.names)}
    linked = np.zeros((len(position), len(position)), bool)
    for name, row in zip(graph.names, linked, strict=True):
        row[np.fromiter(map(position.__getitem__, graph.neighbours[name]), np.intp)] = True
    return linked


def hops(linked: NDArray[np.bool_]) -> NDArray[np.int16]:
    """The fewest hops between each two nodes of a connected graph, by Floyd and Warshall's method."""
    found = np.where(linked, 1, len(linked)).astype(np.int16)
    np.fill_diagonal(found, 0)
    through = np.empty_like(found)
    for middle, row in enumerate(found):
        if middle & (middle - 1) == 0 and found.max() <= 2:
            break  # no way round is shorter than two hops, so a dense graph is done after a few steps
        np.minimum(found, np.add(row[:, None], row, out=through), out=found)
    return found


def spectral_gap(linked: NDArray[np.bool_]) -> float:
    """One minus the second largest magnitude among the eigenvalues of the matrix whose rows `Graph.mixing` gives."""
    even = 1 / (1 + linked.sum(1))
    mixing = np.minimum.outer(even, even) * linked
    np.fill_diagonal(mixing, 1 - mixing.sum(1))
    magnitudes = np.sort(np.abs(np.linalg.eigvalsh(mixing)))
    return 1 - float(magnitudes[:-1].max(initial=0))
