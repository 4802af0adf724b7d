"""Finds the cells of a column that are no measurements: codes for a missing value, and wild values.

Both are told from an honest long tail by the gap that parts them from all other values. The longer the tail is, the
wider that gap must be.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..pool import Array

_NINES = [10**digits - less for digits in range(2, 11) for less in (1, 2, 3)]
_OTHERS = [7777, 8888, 77777, 88888, 99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99, 2**15 - 1, 2**15, 2**31 - 1, 2**31]
USUAL_CODES = np.sort([-9, 2**16 - 1, *(sign * code for code in _NINES + _OTHERS for sign in (1, -1))])
SAMPLE_CELLS = 100_000
MOST_WILD_SHARE, MOST_ABSURD_SHARE = 0.02, 0.1
"""More far rows than the first are a group of their own, such as the pregnant, unless they are absurdly far."""
MANY = 10
"""From this many, rows with one value are no accident, and distinct values are a measurement and not levels."""


@dataclass(frozen=True)
class Outliers:
    codes: tuple[float, ...] = ()
    """Only 0, -1 and the usual codes. They leave the site, and any other value could be a record's own."""
    low: float = -math.inf
    high: float = math.inf
    """Values beyond these are wild, except 0."""

    def is_code(self, values: Array) -> Array:
        return np.isin(values, self.codes)

    def wild(self, values: Array) -> Array:
        found: Array = ((values < self.low) | (values > self.high)) & (values != 0) & ~self.is_code(values)
        return found


def is_usual_code(values: Array) -> Array:
    codes = USUAL_CODES.astype(np.result_type(values, np.float32), copy=False)
    found: Array = codes[codes[:-1].searchsorted(values)] == values
    return found


def sample_step(rows: int, width: int) -> int:
    """The step between the rows of a sample that is enough for any figure that is taken here."""
    # An odd step, lest rows that alternate between two kinds show only one.
    return max(1, min(rows * width // SAMPLE_CELLS, rows // 1000) - 1) | 1


def sample_of(values: Array) -> Array:
    return values[:: sample_step(len(values), values[:1].size)]


def tail_index(distances: Array, count: int) -> float:
    """Hill's estimate from the last `count` sorted distances: about 0.2 for a normal tail, and 1 for Cauchy's."""
    return float(np.log(distances[-count:] / distances[-count - 1]).sum()) / count


def _least_gap(distances: Array, levels: bool) -> float:
    """By what factor a wild value lies further out than all these, as about one honest column in 100,000 would."""
    distances = distances[distances > 0]
    if len(distances) < MANY:
        return 1e4
    count = min(len(distances) // 2, max(MANY, len(distances) // 10))
    return max(50.0 if levels else 10.0, math.exp(min(14, 12 * tail_index(distances, count))))


def _bulk(distinct: Array, counts: Array) -> tuple[float, float] | None:
    """The centre and the reach of the honest values, if there are others."""
    # A value counts only so many times, so that neither zeros nor a code can pass for the whole.
    thinned = np.repeat(distinct, np.minimum(counts, MANY))
    centre = float(thinned[(len(thinned) - 1) // 2])
    distances = np.sort(np.abs(thinned - centre), kind="stable")
    gaps = np.flatnonzero(distances[1:] > 10 * distances[:-1])
    for place in gaps[gaps >= (len(distances) - 1) // 2]:
        reach, gap = float(distances[place]), 1e9
        if reach:
            gap = _least_gap(distances[: place + 1], (np.abs(distinct - centre) <= reach).sum() < 2 * MANY)
        if distances[place + 1] <= gap * (reach := reach or max(1.0, abs(centre))):
            continue
        outside = np.abs(distinct - centre) > reach
        if not len(far := distinct[outside & (distinct != 0)]):
            continue
        rows, is_absurd = counts.sum(), distances[place + 1] > 1000 * gap * reach
        most = min(MOST_ABSURD_SHARE * rows, math.inf if is_absurd else max(3, MOST_WILD_SHARE * rows))
        is_few = counts[outside & (distinct != 0)].sum() <= max(1, most)
        # Many far values are a second cluster, unless they are all one code or are spread as if in other units.
        in_proportion = 30 * reach < np.ptp(far) and far.std() < abs(far.mean()) / 2
        other_units = in_proportion and reach / 2 < abs(centre) < abs(np.median(far)) / 10
        if is_few or ((~outside).sum() >= MANY and (len(far) == 1 or other_units)):
            return centre, reach
    return None


def _is_code(value: float, count: int, others: Array) -> bool:
    """Whether a value that often stands for "missing" does so among the `others`, which are sorted and distinct."""
    if not len(others):
        return value <= -99 or value >= 999
    gap, width = max(others[0] - value, value - others[-1]), others[-1] - others[0]
    if value in (0, -1) and (len(others) < MANY or count < 3):  # both are ordinary levels
        return False
    if value < 0 <= others[0] and (value < -9 or count >= (MANY if value == -1 else 3)):
        return True
    if not width:
        return bool(abs(value) >= 9999 and gap > abs(others[0]))
    return bool(gap > width * (1.5 if count >= 3 and len(others) >= MANY else 20))


def _distinct(values: Array) -> tuple[Array, Array]:
    """The finite values with their counts: of a sample, if nothing lies much beyond that."""
    sample = sample_of(values)
    distinct, counts = np.unique(sample[np.isfinite(sample)], return_counts=True)
    if len(sample) < len(values):
        low, high = distinct[[0, -1]].tolist() if len(distinct) else (0, 0)
        if np.fmin.reduce(values, None) < 2 * low - high or np.fmax.reduce(values, None) > 2 * high - low:
            return np.unique(values[np.isfinite(values)], return_counts=True)
    return distinct, counts


def _marks_classes(wild: Array, labels: Array) -> bool:
    """Whether the far rows gather in some classes. They are then what there is to learn, and no accident."""
    far = np.asarray(wild.reshape(len(wild), -1).any(1))
    if far.sum() < 3:
        return False
    others_far = (np.bincount(labels[far])[labels[far]] - 1) / (np.bincount(labels)[labels[far]] - 1).clip(1)
    return bool(others_far.mean() > max(0.1, min(3 * far.mean(), (1 + far.mean()) / 2)))


def find_outliers(values: Array, labels: Array) -> Outliers:
    if values.itemsize == 1:  # nothing lies far away in a byte
        return Outliers()
    distinct, counts = _distinct(values)
    suspect = is_usual_code(distinct)
    distinct = distinct.astype(np.float64)
    others, low, high, codes = distinct[~suspect], -math.inf, math.inf, []
    if len(others) > 1 and (bulk := _bulk(others, counts[~suspect])):
        low, high = bulk[0] - 2 * bulk[1], bulk[0] + 2 * bulk[1]
        inside = (low <= others) & (others <= high) | (others == 0)
        if (~inside).sum() < MANY:  # a 97 among many far values is one of them
            others = others[inside]
    suspect |= (distinct == 0) | (distinct == -1)
    for value, count in zip(distinct[suspect].tolist(), counts[suspect].tolist(), strict=True):
        if _is_code(value, count, others[others != value]):
            codes.append(value)
    found = Outliers(tuple(codes), low, high)
    if high == math.inf or not _marks_classes(wild := found.wild(values), labels):
        return found
    # A value that would overflow in training is wild in any class.
    return Outliers(found.codes) if np.abs(values[wild]).max() < 1e6 * (high - low) else found
