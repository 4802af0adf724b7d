"""The models that lie between a pool and the node's own, and the choice among them on validation data.

This judges the mixture itself, and so also catches models that are good apart and bad together.
"""

from dataclasses import dataclass

import torch

from ..base import Outcome, Site
from ..common.probe import Probe
from ..common.tensors.weights import Kind, Weights
from ..composition.filtering import blend

CANDIDATES = (0, 1 / 3, 2 / 3, 1)
VALIDATION_ROWS = 128


@dataclass(frozen=True)
class Mixtures:
    site: Site
    own: Weights
    fair_share: float
    """The own model's share of the pool."""
    others: Outcome

    def at(self, keep: float) -> Outcome:
        """The model at this share of the way from the pool to the own model."""
        outcome = blend(self.site, self.own, 1 - (1 - keep) * (1 - self.fair_share), self.others)
        if keep and outcome.weights is not self.own:
            # Running statistics describe the node's inputs and gain little from pooling, so they come home first.
            for mixed, own in zip(outcome.weights.blocks(Kind.STATISTIC), self.own.blocks(Kind.STATISTIC), strict=True):
                mixed.lerp_(own, min(1, keep / CANDIDATES[1]))
        return outcome

    def choose(self, caution: float) -> float:
        """The posterior mean of `keep` under the prior exp(-caution keep^2), which a few samples move only a little."""
        site = self.site
        if not len(site.data.validation):
            return 0.0
        probe = Probe.draw(site, site.data.validation, VALIDATION_ROWS)
        keeps = torch.tensor(CANDIDATES, dtype=torch.float64)
        losses = keeps.new_tensor([probe.loss(self.at(keep).weights) for keep in CANDIDATES])
        finite = losses.isfinite()
        if not finite.any():
            return 1.0
        keeps, losses = keeps[finite], losses[finite]
        # A classifier's loss is in nats. Any other is read as the variance of a Gaussian error.
        unit = 1.0 if site.task.classifies else 2 * abs(float(losses.min())) or 1.0
        posterior = (-len(probe) * (losses - losses.min()) / unit - caution * keeps**2).softmax(0)
        return round(float(posterior @ keeps), 2)
