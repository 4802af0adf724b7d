"""Describes a graph in figures and draws it."""

import math
import warnings
from pathlib import Path

from ..errors import InputError
from ..text import printable
from .graph import Graph
from .layout import positions

__all__ = ["describe", "diameter", "draw", "positions", "spectral_gap"]

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
MOST_NEIGHBOURS_SHOWN = 12
MOST_NAMES_DRAWN = 100


def diameter(graph: Graph) -> int:
    """The most hops between any two nodes of a connected graph."""
    return max(sum(1 for _ in graph.waves(name)) - 1 for name in graph.names)


def spectral_gap(graph: Graph) -> float:
    """One minus the second largest magnitude among the mixing matrix's eigenvalues."""
    if len(graph.names) == 1:
        return 1.0
    import numpy as np

    position = {name: index for index, name in enumerate(graph.names)}
    matrix = np.zeros((len(position), len(position)))
    for name, row in zip(graph.names, matrix, strict=True):
        weights = graph.mixing(name)
        row[[position[other] for other in weights]] = list(weights.values())
    return 1 - float(np.sort(np.abs(np.linalg.eigvalsh(matrix)))[-2])


def describe(graph: Graph) -> str:
    """The graph's figures, then each node's neighbours."""
    degrees = [len(graph.neighbours[name]) for name in graph.names]
    lines = [
        f"nodes         {len(graph.names)}",
        f"edges         {sum(degrees) // 2}",
        f"degrees       min {min(degrees)}, mean {sum(degrees) / len(degrees):.4g}, max {max(degrees)}",
    ]
    if (groups := len(graph.components())) == 1:
        lines += [f"diameter      {diameter(graph)}", f"spectral gap  {spectral_gap(graph):.4g}"]
    else:
        lines += [f"diameter      infinite ({groups} separate groups)", "spectral gap  0"]
    width = max(len(printable(name)) for name in ("node", *graph.names))
    lines += ["", f"{'node':<{width}}  degree  neighbours"]
    for name, degree in zip(graph.names, degrees, strict=True):
        shown = ", ".join(map(printable, graph.neighbours[name][:MOST_NEIGHBOURS_SHOWN]))
        rest = f" and {degree - MOST_NEIGHBOURS_SHOWN} more" if degree > MOST_NEIGHBOURS_SHOWN else ""
        lines.append(f"{printable(name):<{width}}  {degree:>6}  {shown}{rest}".rstrip())
    return "\n".join(lines)


def draw(graph: Graph, path: Path | str) -> None:
    """Save a picture of the graph, in the format that the suffix names."""
    path = Path(path)
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise InputError(f"{printable(str(path))}: end the picture's name in one of {', '.join(PICTURE_SUFFIXES)}")
    from matplotlib import rc_context
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

    places, edges = positions(graph), graph.edges
    side = min(14, 4 + math.sqrt(len(places)) / 1.5)
    figure = Figure(figsize=(side, side))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-1.15, 1.15), ylim=(-1.15, 1.15))
    axes.set_axis_off()
    lines = [(places[one], places[other]) for one, other in edges]
    axes.add_collection(LineCollection(lines, colors="#8493a3", linewidths=min(1.2, 15 / math.sqrt(len(edges) + 1))))
    if len(places) > MOST_NAMES_DRAWN:
        axes.scatter([x for x, _ in places.values()], [y for _, y in places.values()], s=14, c="#2f5d8a", zorder=3)
    else:
        box = {"boxstyle": "round,pad=0.45", "facecolor": "#e3eef9", "edgecolor": "#2f5d8a"}
        for name, (x, y) in places.items():
            axes.text(x, y, printable(name), ha="center", va="center", bbox=box, parse_math=False, usetex=False)
    try:
        # An SVG keeps names as text, so that the viewer's fonts can supply the scripts that ours lacks.
        with warnings.catch_warnings(), rc_context({"svg.fonttype": "none"}):
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(path, dpi=130, bbox_inches="tight")
    except OSError as error:
        raise InputError(f"{printable(str(path))}: {error.strerror}; choose a place that you can write to") from None
