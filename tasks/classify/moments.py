"""Counts, means and variances, which sites can pool without sharing rows."""

import math
from collections.abc import Sequence

import numpy as np

from ..base import Json
from .pool import Array

FEWEST_VALUES = 3
"""The mean and variance of fewer values would give those values away."""


def moments_of(values: Array) -> Json:
    known = values[~np.isnan(values)].astype(np.float64, copy=False)
    if len(known) < FEWEST_VALUES:
        return {"count": 0, "mean": 0.0, "variance": 0.0}
    return {"count": len(known), "mean": float(known.mean()), "variance": float(known.var())}


def pooled_scaling(sites: Sequence[Json]) -> Json:
    """The `mean` to subtract and the `scale` to divide by, as if all the sites' values lay together."""
    count = sum(site["count"] for site in sites) or 1
    mean = math.fsum(site["count"] * site["mean"] for site in sites) / count
    squares = math.fsum(site["count"] * (site["variance"] + (site["mean"] - mean) ** 2) for site in sites)
    deviation = math.sqrt(squares / count)
    constant = deviation <= 1e-12 * abs(mean)
    return {"mean": mean, "scale": 1.0 if constant else deviation}
