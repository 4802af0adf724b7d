"""Training alone: the baseline that any collaboration has to beat."""

from collections.abc import Iterable

from .base import Method, Outcome, Site, Update


class Local(Method):
    name = "local"

    def shares(self, tensor: str) -> bool:
        return False

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        used = {update.name: 1.0 for update in updates if update.name == site.name}
        return Outcome(site.weights, used, skip=frozenset(site.members) - {site.name})
