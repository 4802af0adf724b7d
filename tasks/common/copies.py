"""Finds rows that are copies of one another, which must stay in one part or the test would score memory.

Equal rows are not always copies. With a handful of categorical columns they come by chance, as they will in new data,
and are then as independent as any other rows.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Array = NDArray[Any]

FEWEST_DISTINCT_ROWS = 10
MOST_CHANCE_COLUMNS = 1000
"""Wider rows are never equal by chance."""
UNLIKELY, IMPOSSIBLE = 0.1, 1e-6
"""Thresholds on the expected number of accidental duplicates."""


def hash_rows(array: Array) -> Array:
    rows = array.reshape(len(array), -1)
    return np.fromiter((xxhash.xxh3_64_intdigest(row.tobytes()) for row in rows), np.uint64, len(rows))


def hash_columns(columns: Iterable[Array], rows: int) -> Array:
    keys = np.zeros(rows, np.uint64)
    for column in columns:
        keys ^= np.add(column, 0.0, dtype=np.float64).view(np.uint64)  # the sum turns -0.0 into 0.0
        keys ^= keys >> np.uint64(32)
        keys *= np.uint64(0x9E3779B97F4A7C15)
    return keys


def columns_of(array: Array) -> list[Array] | None:
    """The columns for `find_copies`."""
    rows = array.reshape(len(array), -1)
    return list(rows.T) if rows.shape[1] <= MOST_CHANCE_COLUMNS else None


def _expected_by_chance(columns: Iterable[Array], distinct: Array, repeated: Array) -> Array:
    """How many of the distinct rows would equal each repeated one, if the columns were independent."""
    expected = np.full(len(repeated), float(len(distinct)))
    for column in columns:
        values, own = np.sort(column[distinct]), column[repeated]
        shares = (values.searchsorted(own, "right") - values.searchsorted(own, "left")) / len(values)
        # The zeros of one-hot columns follow from the ones, and must not count again.
        expected *= np.where(shares < 0.65, shares, 1)
        if expected.max() < IMPOSSIBLE:
            break
    return expected


def find_copies(keys: Array, columns: Iterable[Array] | None, labels: Array) -> Array | None:
    """Return the index of each row's first copy, which may be its own, or None if all rows are unique.

    Rows with equal inputs have equal `keys`. Without `columns`, no two are equal by chance.
    """
    ordered = np.sort(keys)
    if (ordered[1:] != ordered[:-1]).all():
        return None
    _, firsts, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    if len(firsts) < FEWEST_DISTINCT_ROWS:
        return None
    copied = sizes > 1
    if columns is not None:
        # A copy has its original's label, so labels that often differ speak for chance.
        mixed = len(np.unique(groups[labels != labels[firsts[groups]]])) / copied.sum()
        expected = _expected_by_chance(columns, firsts, firsts[copied])
        copied[copied] = expected < (UNLIKELY if mixed < 0.1 else IMPOSSIBLE)
    return np.where(copied[groups], firsts[groups], np.arange(len(keys))) if copied.any() else None


def has_copy(originals: Array) -> Array:
    """Whether each row is a copy or has one."""
    found: Array = np.bincount(originals)[originals] > 1
    return found


def parts_in_order(originals: Array, order: Array) -> Array:
    """Each row's part (0, 1 or 2), when the originals in `order` and their copies fill 70, 10 and 20% in turn."""
    sizes = np.bincount(originals)[order]
    parts = np.zeros(len(originals), np.int64)
    parts[order] = np.digitize((sizes.cumsum() - sizes / 2) / sizes.sum(), [0.7, 0.8])
    found: Array = parts[originals]
    return found
