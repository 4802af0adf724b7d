"""Describes a graph in figures and draws it."""

import math
import warnings
from pathlib import Path

from ..errors import InputError
from ..text import columns, printable
from .graph import Graph
from .layout import positions
from .matrices import adjacency, hops, spectral_gap

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
MOST_NEIGHBOURS_SHOWN = 12
MOST_NAMES_DRAWN = 100


def describe(graph: Graph) -> str:
    """The figures of a connected graph, then each node's neighbours."""
    linked, degrees = adjacency(graph), [len(others) for others in graph.neighbours.values()]
    figures = [
        ["nodes", str(len(degrees))],
        ["edges", str(sum(degrees) // 2)],
        ["degrees", f"min {min(degrees)}, mean {sum(degrees) / len(degrees):.4g}, max {max(degrees)}"],
        ["diameter", str(hops(linked).max())],
        ["spectral gap", f"{spectral_gap(linked):.4g}"],
    ]
    rows = [["node", "degree", "neighbours"]]
    for name, others in graph.neighbours.items():
        rest = f" and {more} more" if (more := len(others) - MOST_NEIGHBOURS_SHOWN) > 0 else ""
        rows.append([name, str(len(others)), ", ".join(others[:MOST_NEIGHBOURS_SHOWN]) + rest])
    return "\n\n".join(filter(None, ["\n".join(graph.notices), columns(figures), columns(rows)]))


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
