"""BALANCE (Fang et al., 2024): accept j if ||theta_j - theta|| <= gamma exp(-kappa t / T) ||theta||."""

import math
from collections.abc import Iterable

from pydantic import Field
from torch import Tensor

from .base import Method, Outcome, Site, Update
from .common.filtering import Neighbourhood, length
from .common.weights import Weights


class Balance(Method):
    name = "balance"
    modes = ("gossip", "async")

    radius: float = Field(2.0, gt=0)
    """How far a neighbour may lie in the first round, in norms of the own model (gamma)."""
    tightening: float = Field(1.0, ge=0)
    """How fast the radius shrinks (kappa)."""
    self_weight: float = Field(0.5, ge=0, le=1)
    """The own model's share of the mix."""

    def position(self, site: Site, weights: Weights) -> Tensor:
        """The point that stands for a model when distances are taken."""
        return weights.vector()

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        neighbours = Neighbourhood(site, updates)
        centre = self.position(site, neighbours.own)
        radius = self.radius * math.exp(-self.tightening * (site.round - 1) / site.rounds) * length(centre)
        for update in neighbours:
            distance = length(self.position(site, update.weights) - centre)
            if distance <= radius:
                neighbours.accept(update, "it lies within the radius", distance=distance, radius=radius)
            else:
                neighbours.reject(update, "it lies outside the radius", distance=distance, radius=radius)
        return neighbours.outcome(self.self_weight)
