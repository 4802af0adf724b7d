from covey.methods.base import Method, Outcome
from covey.methods.mixing import RunningMean


class Nearby(Method):
    """Average with the neighbours whose models lie near the node's own."""

    modes = ("gossip", "async")
    radius: float = 1.0  # a setting: --set nearby.radius=0.5

    def combine(self, site, updates):
        own, mean, judgements = site.weights.vector(), RunningMean(site.weights), {}
        for update in updates:
            distance = float((update.weights.vector() - own).norm() / own.norm())
            trust = max(0.0, 1 - distance / self.radius)
            mean.add(update.name, update.weights, trust * update.samples)
            judgements[update.name] = {"trust": trust, "reason": "it is near" if trust else "it is too far away"}
        return Outcome(*mean.result(), judgements=judgements)
