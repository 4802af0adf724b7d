"""What a site tells of a column of numbers: rounded figures of many rows, from which no row can be worked out."""

import math
from collections.abc import Callable

import numpy as np

from ...base import Json
from ..pool import Array
from .outliers import Outliers, sample_step, tail_index

FEWEST_ROWS = 10
"""No figure, category or class name leaves a site unless this many rows stand behind it."""


def _coarse(value: float, bits: int, unit: float = 0, rounding: Callable[[float], int] = round) -> float:
    """The value, kept to the leading bits of `unit` or else of itself. This comes out the same on any machine."""
    step = math.ldexp(1, math.frexp(unit or value)[1] - bits)
    return rounding(value / step) * step


def _reach(extremes: Array, centre: float, margin: float, rank: int) -> float:
    """How far above the centre an honest row could lie, from sorted rows. The `rank` furthest count as one."""
    count = min(2 * FEWEST_ROWS, len(extremes) // 4)
    most = min(1000, max(8, len(extremes) / 25))
    # Measured from further back, the few rows of a small site do not pass for a long tail.
    distances = np.maximum(extremes[: len(extremes) - rank + 1][-count - 1 :] - centre, 0) + margin
    return float(distances[-1] * math.exp(min(10 * tail_index(distances, count), math.log(most))))


def _size(cells: Array, bits: int) -> list[float]:
    """Bounds on the geometric mean of what is not zero. It shows a change of units under any skew."""
    logs = np.sort(np.log(np.abs(cells[cells != 0])))
    least = min(FEWEST_ROWS, len(logs) // 4)
    logs[:least] = logs[least]  # or one value next to zero would move both
    middle, doubt = logs.mean(), (3 + 30 / len(logs)) * logs.std() / math.sqrt(len(logs))
    return [_coarse(math.exp(middle + min(doubt, 50) * side), bits) for side in (-1, 1)]


def figures_of(column: Array, training: Array, outliers: Outliers) -> Json:
    """The figures of a column's or a channel's training rows, without its outliers. Too few rows give none."""
    sample = column[training[:: (step := sample_step(len(training), column[0].size))]]
    rows = sample.reshape(len(sample), column[0].size).astype(np.float64)
    if outliers != Outliers():
        rows[(outliers.is_code(sample) | outliers.wild(sample)).reshape(rows.shape)] = np.nan
    cells = lows = highs = np.sort(rows[~np.isnan(rows)])
    downwards, upwards = -cells[::-1], cells
    if rows.shape[1] > 1:
        lows, highs = (ends[~np.isnan(ends)] for ends in (np.fmin.reduce(rows, 1), np.fmax.reduce(rows, 1)))
        downwards, upwards = np.sort(-lows), np.sort(highs)
    if (count := len(lows)) < FEWEST_ROWS:
        return {}
    centre = float(cells[len(cells) // 2])
    figures: Json = {"count": int(float(f"{count * step:.0e}"))}
    varied = int(((lows != centre) | (highs != centre)).sum())
    if varied < FEWEST_ROWS <= count - varied:
        # The spread of such a column would be that of the few rows that differ.
        return figures | {"mean": float(f"{centre:.1e}"), "deviation": 0.0, "constant": not varied}

    rank = min(FEWEST_ROWS, count // 4 + 1)
    low, high = -float(downwards[-rank]), float(upwards[-rank])
    if (width := high - low) <= 1e-12 * abs(centre):
        width = float(np.sort(np.maximum(highs - centre, centre - lows))[-rank])
    trimmed, bits = cells.clip(low - width, high + width), 3 + (count >= 20) + (count >= 100)
    if (deviation := _coarse(float(trimmed.std()), bits + 1)) <= 1e-12 * abs(centre):
        return {}
    mean = _coarse(float(trimmed.mean()), bits, deviation)
    below, above = _reach(downwards, -centre, width / 2, rank), _reach(upwards, centre, width / 2, rank)
    figures |= {
        "mean": mean,
        "deviation": deviation,
        "low": mean - _coarse(below + mean - centre, 3, rounding=math.ceil),
        "high": mean + _coarse(above + centre - mean, 3, rounding=math.ceil),
        "varied": _coarse(varied / count, 2),
    }
    return figures | ({"size": _size(trimmed, bits)} if ((lows != 0) | (highs != 0)).sum() >= FEWEST_ROWS else {})


def exact_scaling(values: Array, fewest: int = FEWEST_ROWS) -> Json:
    """The `mean` and `scale` without rounding, for data that is no site's secret."""
    known = values[~np.isnan(values)].astype(np.float64, copy=False)
    if (count := len(known)) < fewest:
        return {"mean": 0.0, "scale": 1.0}
    # The order of these steps decides the last bits, which the fingerprints of stored runs depend on.
    mean = count * float(known.mean()) / count
    deviation = math.sqrt(count * (float(known.var()) + (float(known.mean()) - mean) ** 2) / count)
    return {"mean": mean, "scale": 1.0 if deviation <= 1e-12 * abs(mean) else deviation}
