"""FedPav (Zhuang et al., 2020): FedAvg of the backbone under a leader, while each node keeps its own classifier."""

from .base import Site
from .fedavg import FedAvg


class FedPav(FedAvg):
    name = "fedpav"
    modes = ("leader", "gossip", "async")

    def check(self, site: Site) -> None:
        super().check(site)
        if not (site.private or self.keep_local):
            site.task.notices.append(
                "this task keeps no classifier on the node, so fedpav is fedavg without keep_local"
            )
