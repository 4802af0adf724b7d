from dataclasses import replace

from covey.methods.base import Filter, OuterOptimiser


class Bounded(Filter):
    """Leave out the updates that have moved too far in this round."""

    limit: float = 10.0  # a setting: --set bounded.limit=5

    def screen(self, site, updates, aggregate):
        start = site.start.vector()
        return aggregate(update for update in updates if (update.weights.vector() - start).norm() <= self.limit)


class Smoothed(OuterOptimiser):
    """Adopt the mean of this round's aggregate and the last one."""

    def apply(self, site, outcome):
        weights, last = outcome.weights.clone(), site.carried.get("last", outcome.weights.floats)
        for block, earlier in zip(weights.floats, last, strict=True):
            block.lerp_(earlier, 0.5)
        return replace(outcome, weights=weights, carried={"last": outcome.weights.floats})
