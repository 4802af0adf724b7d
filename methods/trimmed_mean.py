"""The trimmed mean (Yin et al., 2018): in each coordinate, drop the extremes at both ends and average the rest."""

from collections.abc import Iterable, Sequence

import torch
from pydantic import Field

from ..activity import note_step
from .base import Aggregator, Method, Outcome, Site, Update
from .common.tensors.weights import Weights, widen

COORDINATES_AT_ONCE = 2**16


def middle_mean(models: Sequence[Weights], cut: int, fallback: Weights) -> Weights:
    """Each coordinate's mean without its `cut` lowest and `cut` highest values. Extras come from `fallback`."""
    result = fallback.clone()
    for target, *sources in zip(result.floats, *(model.floats for model in models), strict=True):
        for piece, *values in zip(*(block.split(COORDINATES_AT_ONCE) for block in [target, *sources]), strict=True):
            note_step()
            rows = widen(torch.stack(values, 1))
            rows.numpy().sort()  # several times faster than torch on short rows
            piece.copy_(rows[:, cut : len(models) - cut].double().mean(1))
    for target, *sources in zip(result.integers, *(model.integers for model in models), strict=True):
        target.copy_(torch.stack(sources).amax(0))
    return result


def _cut(share: float, models: int) -> int:
    return min(int(share * models + 1e-9), (models - 1) // 2)


def trim(site: Site, updates: Iterable[Update], share: float) -> Outcome:
    """Trim this share of the models from each end, but always leave one."""
    models = {update.name: update.weights for update in updates if update.samples}
    if not models:
        return Outcome(site.start, {})
    cut = _cut(share, len(models))
    return Outcome(middle_mean(list(models.values()), cut, site.start), dict.fromkeys(models, 1 / len(models)))


class TrimmedMeanAggregator(Aggregator):
    name = "trimmed-mean"

    share: float = Field(0.34, ge=0, le=0.5)
    """The share of the values to drop at each end, rounded down. The default trims one of three, or three of ten."""

    def unused_settings(self, site: Site) -> dict[str, str]:
        if not self.share or _cut(self.share, nodes := len(site.members)):
            return {}
        return self._given("share", unused_because=f"it trims none of {nodes} models")

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        return trim(site, updates, self.share)


class TrimmedMean(TrimmedMeanAggregator, Method):
    name = "trimmed-mean"
