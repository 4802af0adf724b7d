"""Brings a site's numbers, or new ones, into line with the agreed scaling, and says what was wrong with them."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ...text import counted
from ..base import Json
from .moments import FEWEST_ROWS
from .outliers import Outliers, find_outliers, is_usual_code, sample_of
from .pool import Array, Pool, listing
from .scaling import LINEAR_UP_TO

FEWEST_TO_SEARCH = 50
"""In fewer new rows, a 99 or a 9999 may stand apart from the others by chance."""

Warn = Callable[[str, str], None]


def ranges_in(encoding: Json) -> dict[str, Json]:
    """What was agreed of each column or channel of numbers."""
    if "columns" in encoding:
        return {column["name"]: column for column in encoding["columns"] if "values" not in column}
    return dict(encoding.get("ranges", {}))


def columns_named(names: list[str]) -> str:
    return f"column{'s' * (len(names) > 1)} {listing(names, 6)}"


def _outside(values: Array, agreed: Json) -> Array:
    found: Array = (values < agreed.get("low", -np.inf)) | (values > agreed.get("high", np.inf))
    return found


def _converted(values: Array, own: Json, agreed: Json) -> Array:
    converted: Array = (values - own["mean"]) * (agreed["scale"] / own["scale"]) + agreed["mean"]
    return converted


def site_warnings(encoding: Json) -> Iterator[tuple[str, str]]:
    """What the comparison of the sites found. It is read from the encoding, so that every node and resume has it."""
    problems = {
        "units": "seems to be in other units than at the other nodes, so it is rescaled to match them; convert it",
        "constant": "has one value throughout, though it varies at other nodes; if that stands for a missing value, "
        "leave the cells empty or add the column to classify.ignore",
    }
    for kind, problem in problems.items():
        columns: dict[str, list[str]] = {}
        for name, agreed in ranges_in(encoding).items():
            for node in agreed.get(kind, ()):
                columns.setdefault(node, []).append(name)
        for node, names in columns.items():
            yield kind, f"node {node}: {'each of ' * (len(names) > 1)}{columns_named(names)} {problem}"


def name_outliers(pool: Pool, node: str, rows: Array, outliers: Mapping[str, Outliers], warn: Warn) -> list[str]:
    """Warn of the outliers in a node's rows. Warnings are logged, so only the returned notices tell of single rows."""
    coded, wild, codes, notices = [], [], set(), []
    for name, found in outliers.items():
        values = pool.inputs.numbers[name][rows]
        if held := [code for code in found.codes if (values == code).any()]:
            coded.append(name)
            codes |= set(held)
        if (places := np.argwhere(found.wild(values) | np.isinf(values))).size:
            wild.append(name)
            notices.append(
                f"{pool.source}: {counted(len(places), 'wild value')} in {listing([name])} at node {node}, such as "
                f"{values[tuple(places[0])]:g} in row {pool.origins_of(rows[places[0, 0]])}"
            )
    if coded:
        warn(
            "missing_codes",
            f"node {node}: {' and '.join(f'{code:.10g}' for code in sorted(codes)[:3])} in {columns_named(coded)} "
            "seems to stand for a missing value, and is read as an empty cell; if it is one, leave those cells empty",
        )
    if wild:
        warn(
            "wild_values",
            f"node {node}: some values in {columns_named(wild)} lie far from all the others, so they are left out of "
            "the scaling and capped; correct them",
        )
    return notices[:3]


def _caps(found: Outliers, scaling: Json) -> tuple[float, float]:
    """Where wild values are moved to. One that is usual at other sites stays as it is."""
    if "low" not in scaling:
        return found.low, found.high
    reach = LINEAR_UP_TO * scaling["scale"]
    return min(found.low, scaling["mean"] - reach), max(found.high, scaling["mean"] + reach)


def repair_site(pool: Pool, node: str, rows: Array, outliers: Mapping[str, Outliers], encoding: Json) -> list[str]:
    """Repair a node's rows in place. Returns the columns that were emptied for lying outside the agreed range."""
    emptied, ranges = [], ranges_in(encoding)
    for name, column in pool.inputs.numbers.items():
        agreed, found = ranges.get(name, {}), outliers.get(name)
        own = agreed.get("units", {}).get(node)
        unmeasured = node in agreed.get("unmeasured", ())
        # A node that was too small to give figures, or came later, was never compared with the others.
        if not (found or own or unmeasured) and not _outside(column[rows[:100]], agreed).any():
            continue
        values = column[rows].astype(np.float64)
        if found:
            wild = found.wild(column[rows])
            values[wild] = values[wild].clip(*_caps(found, own or agreed))
            values[found.missing(column[rows])] = np.nan
        if own:
            values = _converted(values, own, agreed)
        if unmeasured or 2 * _outside(values, agreed).sum() > (~np.isnan(values)).sum():
            values[:] = np.nan
            emptied += [name] * (not unmeasured)
        pool.inputs.put(name, rows, values, agreed.get("mean"))
    return emptied


def _likeliest_units(values: Array, agreed: Json) -> str | None:
    """The node whose units the values are in, or None for the common ones."""
    known = sample_of(values)[np.isfinite(sample_of(values))]
    if len(values) < FEWEST_ROWS or not len(known):
        return None
    scalings = {None: agreed, **agreed["units"]}
    misfits = {
        node: np.log(own["scale"]) + np.median(np.abs(known - own["mean"])) / own["scale"]
        for node, own in scalings.items()
    }
    node: str | None = min(misfits, key=misfits.__getitem__)
    return node


def repair_new(pool: Pool, encoding: Json, notices: list[str]) -> Array:
    """Treat new rows as the training rows were. Returns whether each lies far outside the training range."""
    rows, ranges = np.arange(len(pool.labels)), ranges_in(encoding)
    far, columns = np.zeros(len(rows), bool), []
    for name, column in pool.inputs.numbers.items():
        agreed = ranges.get(name, {})
        values, missing = column, np.isinf(column)
        if node := _likeliest_units(column, agreed) if "units" in agreed else None:
            notices.append(f"{pool.source}: column {listing([name])} is taken to be in the units of node {node}")
            values = _converted(column.astype(np.float64), agreed["units"][node], agreed)
        if (outside := _outside(values, agreed) | missing).any():
            columns.append(name)
            far |= outside.reshape(len(rows), -1).any(1)
            missing |= outside & is_usual_code(column)
        if len(rows) >= FEWEST_TO_SEARCH:
            codes = find_outliers(column, pool.labels).missing(column)
            missing |= codes & (outside | is_usual_code(column)) if codes.any() and "low" in agreed else codes
        if node or missing.any():
            pool.inputs.put(name, rows, np.where(missing, np.nan, values), agreed.get("mean"))
    if columns:
        notices.append(
            f"{pool.source}: {counted(int(far.sum()), 'row')} of {len(rows):,} far outside the training range, in "
            f"{columns_named(columns)}; the model's answers there mean little"
        )
    return far
