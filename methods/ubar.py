"""UBAR (Guo et al., 2021): of the nearest neighbours, keep those that do as well as the own model on a batch."""

import math
from collections.abc import Iterable

from pydantic import Field

from .base import Method, Outcome, Site, Update
from .common.filtering import Neighbourhood, Probe, distance


class Ubar(Method):
    name = "ubar"
    modes = ("gossip", "async")

    honest_share: float = Field(0.4, gt=0, le=1)
    """The share of the neighbours, nearest first, that are tried on the batch (rho)."""
    self_weight: float = Field(0.5, ge=0, le=1)
    """The own model's share of the mix."""

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        neighbours = Neighbourhood(site, updates)
        others = list(neighbours)
        distances = {update.name: distance(update.weights, neighbours.own) for update in others}
        count = max(1, int(self.honest_share * len(others) + 1e-9))
        nearest = sorted(others, key=lambda update: distances[update.name])[:count]
        probe = Probe.draw(site, site.data.train, site.batch_size)
        losses = {update.name: loss for update in nearest if math.isfinite(loss := probe.loss(update.weights))}
        own_loss = probe.loss(neighbours.own)
        kept = [name for name in losses if losses[name] <= own_loss] or sorted(losses, key=losses.__getitem__)[:1]
        for update in others:
            numbers = {"distance": distances[update.name]}
            if update.name in kept:
                neighbours.accept(update, "it is near, and its loss is low", loss=losses[update.name], **numbers)
            elif update.name in losses:
                neighbours.reject(update, "its loss is above the own model's", loss=losses[update.name], **numbers)
            else:
                neighbours.reject(update, "it is not among the nearest models with a finite loss", **numbers)
        return neighbours.outcome(self.self_weight)
