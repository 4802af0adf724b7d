"""FedAvg among the right peers: the reference for a run whose nodes fall into groups with conflicting labels."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from covey.methods.base import Outcome, Site, Update
from covey.methods.fedavg import FedAvg


class RightPeers(FedAvg):
    """Is told the groups, which `trust` has to find out."""

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        options: Any = site.task.options
        groups = options.label_groups
        group = site.members[site.members.index(site.name) % groups :: groups]
        outcome = super().combine(site, (update for update in updates if update.name in group))
        return replace(outcome, skip=frozenset(site.members) - set(group))
