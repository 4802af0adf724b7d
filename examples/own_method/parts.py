from covey.methods.base import Filter


class Bounded(Filter):
    """Leave out the updates that have moved too far in this round."""

    limit: float = 10.0  # a setting: --set bounded.limit=5

    def screen(self, site, updates, aggregate):
        start = site.start.vector()
        return aggregate(update for update in updates if (update.weights.vector() - start).norm() <= self.limit)
