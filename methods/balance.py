"""BALANCE (Fang et al., 2024): accept j if ||theta_j - theta|| <= gamma exp(-kappa t / T) ||theta||."""

import math
from collections.abc import Iterable

from pydantic import Field
from torch import Tensor

from ..tasks.base import Json
from .base import Aggregate, Filter, Outcome, Site, Update
from .common.tensors.weights import Weights
from .composition.filtering import FilterMethod, l2_norm, mix_with_neighbours, own_weights


class BalanceFilter(Filter):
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

    def screen(self, site: Site, updates: Iterable[Update], aggregate: Aggregate) -> Outcome:
        own = own_weights(site)
        centre = self.position(site, own)
        radius = self.radius * math.exp(-self.tightening * (site.round - 1) / site.rounds) * l2_norm(centre)

        def judge(update: Update) -> Json:
            distance = l2_norm(self.position(site, update.weights) - centre)
            reason = f"it lies {'within' if distance <= radius else 'outside'} the radius"
            return {"trust": float(distance <= radius), "reason": reason, "distance": distance, "radius": radius}

        return mix_with_neighbours(site, own, self.self_weight, updates, judge, aggregate)


class Balance(BalanceFilter, FilterMethod):
    name = "balance"
