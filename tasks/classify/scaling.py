"""From the sites' figures of a column to one scaling, on which a site that is unlike the others has no effect."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from statistics import median

import numpy as np

from ..base import Json
from .pool import Array

ROBUST = "robust"
"""The key in an encoding under which outliers are repaired and far values saturate. Older encodings lack it."""
LINEAR_UP_TO, LARGEST_INPUT = 6.0, 12.0
"""In deviations."""

Classes = Mapping[str, Collection[str]]
"""The classes that each site is known to hold."""


def saturate(inputs: Array) -> None:
    """Draw far standardised values in, in place. They keep their order, but no one cell can swamp a batch."""
    if (far := np.abs(inputs) > LINEAR_UP_TO).any():
        drawn_in = LINEAR_UP_TO + np.log1p(np.abs(inputs[far]) - LINEAR_UP_TO) / 2
        inputs[far] = np.copysign(np.minimum(drawn_in, LARGEST_INPUT), inputs[far])


def _pooled(sites: Sequence[Json]) -> Json:
    """The `mean` to subtract and the `scale` to divide by, as if all the sites' values lay together."""
    count = sum(site["count"] for site in sites)
    mean = math.fsum(site["count"] * site["mean"] for site in sites) / count
    squares = math.fsum(site["count"] * (site["deviation"] ** 2 + (site["mean"] - mean) ** 2) for site in sites)
    deviation = math.sqrt(squares / count)
    if not any(site["deviation"] for site in sites):
        # A constant is known to two digits, and what is left of it must stay small.
        last_digit = 10.0 ** (int(f"{mean:e}".partition("e")[2]) - 1)
        return {"mean": mean, "scale": max(last_digit, deviation if deviation > 1e-9 * last_digit else 1.0)}
    low = min(site.get("low", site["mean"] - deviation) for site in sites)
    high = max(site.get("high", site["mean"] + deviation) for site in sites)
    return {"mean": mean, "scale": deviation, "low": low, "high": high}


def _size_ratio(small: Json, large: Json) -> float:
    """By what factor the second's values are surely larger, where their spread is larger too."""
    if "size" not in small or "size" not in large:
        return 1.0
    return float(min(large["size"][0] / small["size"][1], 2 * large["deviation"] / small["deviation"]))


def _lie_apart(small: Json, large: Json) -> bool:
    """Whether two sites' values do not meet, as with pounds and kilograms or with kelvins and degrees."""
    distance = abs(large["mean"] - small["mean"]) / (small["deviation"] + large["deviation"])
    factor = large["mean"] / small["mean"] if small["mean"] else 0
    in_proportion = factor > 1.7 and 2 / 3 < large["deviation"] / small["deviation"] / factor < 3 / 2
    return bool(distance > (1.5 if in_proportion else 10))


def _shared_classes(first: Sequence[str], second: Sequence[str], classes: Classes) -> float:
    """The share of two groups' classes that both hold, or 1 if that is not known."""
    one, other = ({name for site in group for name in classes.get(site, ())} for group in (first, second))
    return len(one & other) / len(one | other) if one and other else 1.0


def _groups(sites: Mapping[str, Json], by_place: bool) -> list[list[str]]:
    """Sites in like units, the most first. In order of size, a site joins the one before it unless they are unlike."""
    order = sorted(sites, key=lambda name: math.hypot(sites[name]["mean"], sites[name]["deviation"]))
    groups = [order[:1]]
    for before, name in pairwise(order):
        if _size_ratio(sites[before], sites[name]) > 6 or (by_place and _lie_apart(sites[before], sites[name])):
            groups.append([])
        groups[-1].append(name)
    return sorted(groups, key=lambda group: (-len(group), -sum(sites[name]["count"] for name in group)))


def _in_other_units(sites: Mapping[str, Json], classes: Classes) -> list[list[str]]:
    main, *others = _groups(sites, by_place=True)
    if 2 * len(main) < len(sites):  # most sites lie apart, so the column describes the site, as a latitude does
        main, *others = _groups(sites, by_place=False)

    def is_odd(group: list[str]) -> bool:
        # Sites with other classes have good reason to have other values.
        shared, one, other = _shared_classes(main, group, classes), sites[main[0]], sites[group[0]]
        return shared > 0.5 or (shared > 0 and max(_size_ratio(one, other), _size_ratio(other, one)) > 20)

    return list(filter(is_odd, others))


def agree_on_scaling(figures: Mapping[str, Json], classes: Classes) -> Json:
    """A column's scaling and range. It is empty if no site gave figures.

    `units` has the scaling of each site that is in other units. `constant` lists the sites where the column has one
    value though it varies elsewhere, and `unmeasured` those of them where that value is not a usual one.
    """
    if "agreed" in (first := next(iter(figures.values()))):  # the nodes split one source, and compared themselves
        return dict(first["agreed"])
    varying = {name: site for name, site in figures.items() if site.get("deviation")}
    flat = {name: site for name, site in figures.items() if site.get("deviation") == 0}
    if not varying:
        return _pooled(list(flat.values())) if flat else {}
    units: Json = {}
    for group in _in_other_units(varying, classes):
        units |= dict.fromkeys(group, _pooled([varying.pop(name) for name in group]))
    apart = [name for name in flat if not _shared_classes([name], list(varying), classes)]
    agreed = _pooled([*varying.values(), *(flat[name] for name in apart)])
    # In a sparse column, a small site may have only zeros by chance.
    varied = median(site["varied"] for site in varying.values())
    constant = [
        name for name, site in flat.items() if site["constant"] and site["count"] * -math.log(1.001 - varied) > 15
    ]
    unmeasured = [
        name
        for name in constant
        if name not in apart and varied > 0.5 and abs(flat[name]["mean"] - agreed["mean"]) > 2 * agreed["scale"]
    ]
    found = {"units": units, "constant": constant, "unmeasured": unmeasured}
    return agreed | {key: value for key, value in found.items() if value}
