"""From the sites' figures of a column to one scaling, on which a site that is unlike the others has no effect."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from statistics import median

import numpy as np

from ...base import Json
from ..pool import Array

ROBUST = "robust"
"""The key in an encoding under which outliers are repaired and far values saturate. Older encodings lack it."""
LINEAR_UP_TO, LARGEST_INPUT = 6.0, 12.0
"""In deviations."""
CODE_CAP = 3.0
"""How many deviations from the mean a code is put, where it cannot have an input of its own."""
UNLIKE, WIDER, OTHER_UNITS = 6, 8, 50
"""From these ratios to the other sites, one is named, may not set the scale, and is rescaled."""
DEGREES = [(1.8, 32.0), (1.0, 273.15)]
"""The factor and the offset from Celsius to Fahrenheit and to kelvins."""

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


def _in_proportion(one: Json, other: Json) -> bool:
    """Whether a factor alone could turn one site's values into the other's."""
    first, second = (site["mean"] / site["deviation"] for site in (one, other))
    return bool(abs(first - second) < 0.5 + min(abs(first), abs(second)) / 2)


def _in_other_units(small: Json, large: Json) -> bool:
    """Whether no other population could explain the difference."""
    spread = large["deviation"]
    in_degrees = large["mean"] - small["mean"] > 10 * (small["deviation"] + spread) and any(
        abs(small["mean"] * factor + offset - large["mean"]) < spread for factor, offset in DEGREES
    )
    return in_degrees or (_size_ratio(small, large) > OTHER_UNITS and _in_proportion(small, large))


def _are_unlike(small: Json, large: Json) -> bool:
    return _size_ratio(small, large) > UNLIKE or _lie_apart(small, large)


def _odd_groups(sites: Mapping[str, Json], classes: Classes, differ: Callable[[Json, Json], bool]) -> list[list[str]]:
    """All groups but the one of the most sites. In order of size, a site joins the one before it unless they differ."""
    order = sorted(sites, key=lambda name: math.hypot(sites[name]["mean"], sites[name]["deviation"]))
    groups = [order[:1]]
    for before, name in pairwise(order):
        if differ(sites[before], sites[name]):
            groups.append([])
        groups[-1].append(name)
    main, *others = sorted(groups, key=lambda group: (-len(group), -sum(sites[name]["count"] for name in group)))

    def is_odd(group: list[str]) -> bool:
        # Sites with other classes have good reason to have other values, and so do all if the column is a latitude.
        shared, one, other = _shared_classes(main, group, classes), sites[main[0]], sites[group[0]]
        ratio = max(_size_ratio(one, other), _size_ratio(other, one))
        return (shared > 0.5 and (2 * len(main) >= len(sites) or ratio > UNLIKE)) or (shared > 0 and ratio > 20)

    return list(filter(is_odd, others))


def _is_too_wide(name: str, sites: Mapping[str, Json], classes: Classes) -> bool:
    """Whether a site's spread would squash the others', and comes of a factor or of far rows that they lack."""
    names = [other for other in sites if other != name]
    own, others = sites[name], sorted((sites[other] for other in names), key=lambda site: site["deviation"])
    if not others or own["deviation"] <= WIDER * (usual := others[len(others) // 2])["deviation"]:
        return False
    # The share of far rows that would give this mean and deviation. A site with under ten of them shows none.
    share = 1 - 1 / (1 + ((own["mean"] - usual["mean"]) / own["deviation"]) ** 2)
    would_show = share * max(site["count"] for site in others) > 15
    has_far_rows = share < 0.6 and would_show and own["deviation"] > WIDER * others[-1]["deviation"]
    # Values that start near zero, as ages do, are in proportion in any two populations.
    has_factor = abs(own["mean"]) > 3 * own["deviation"] and len(others) > 1 and _in_proportion(own, usual)
    return (has_far_rows or has_factor) and _shared_classes([name], names, classes) > 0.5


def _has_odd_zeros(own: Json, sites: Mapping[str, Json]) -> bool:
    """Whether 0 is a code at a site, and not at most of those that are large enough to say so."""
    coded = [0 in site.get("codes", ()) for site in sites.values() if 2 * site["count"] >= own["count"]]
    return 0 in own.get("codes", ()) and 2 * sum(coded) <= len(coded)


def _compared(varying: dict[str, Json], flat: Mapping[str, Json], codes: set[float], classes: Classes) -> Json:
    found: Json = {"zeros": [name for name, site in varying.items() if _has_odd_zeros(site, varying)], "units": {}}
    for group in _odd_groups(varying, classes, _in_other_units):
        found["units"] |= dict.fromkeys(group, _pooled([varying.pop(name) for name in group]))
    # A site that is left out here finds its rows outside the range, and is named for that.
    varying = {name: site for name, site in varying.items() if not _is_too_wide(name, varying, classes)}
    found["unlike"] = [name for group in _odd_groups(varying, classes, _are_unlike) for name in group]

    # A sparse column may well have one value at a site, and so may a flag that most sites seldom set.
    varied, usual = median(site["varied"] for site in varying.values()), _pooled(list(varying.values()))
    often_varies = varied > (0.3 if len(varying) > len(flat) else 0.5)
    found["constant"] = [
        name
        for name, site in flat.items()
        if site["constant"] and often_varies and site["count"] * -math.log(1.001 - varied) > 15
    ]
    pooled = list(varying.values())
    for name, site in flat.items():
        distance = (abs(site["mean"] - usual["mean"]) - abs(site["mean"]) / 20) / usual["scale"]  # known to 5%
        if distance > LINEAR_UP_TO and name in found["constant"] and site["mean"] in (0, -1, -9):
            codes.add(site["mean"])
        elif distance > 2:  # left out of the scaling, it would swamp its site's inputs
            pooled.append(site)
    return _pooled(pooled) | {key: value for key, value in (found | {"codes": sorted(codes)}).items() if value}


def agree_on_scaling(figures: Mapping[str, Json], classes: Classes) -> Json:
    """A column's scaling, range and `codes`. It is empty if no site gave figures.

    `units` has the scaling of each site that is in other units. `unlike`, `constant` and `zeros` list sites to name.
    """
    if "agreed" in (first := next(iter(figures.values()))):  # the nodes split one source, and compared themselves
        return dict(first["agreed"])
    varying = {name: site for name, site in figures.items() if site.get("deviation")}
    flat = {name: site for name, site in figures.items() if site.get("deviation") == 0}
    if not varying and not flat:
        return {}
    if "as_is" in first:
        return _pooled([*varying.values(), *flat.values()]) | {"as_is": True}
    codes = {code for site in figures.values() for code in site.get("codes", ())}
    if varying:
        return _compared(varying, flat, codes, classes)
    return _pooled(list(flat.values())) | ({"codes": sorted(codes)} if codes else {})
