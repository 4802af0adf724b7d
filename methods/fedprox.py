"""FedProx (Li et al., 2020): FedAvg with (mu / 2) ||theta - theta_start||^2 added to the loss."""

import torch
from pydantic import Field

from .base import Site, Trainer, minimise
from .common.gradients import gradients_of, shared_parameters
from .fedavg import FedAvg


class Proximal(Trainer):
    name = "fedprox"

    mu: float = Field(0.01, ge=0)
    """How strongly training is pulled back to the weights that the round began with."""

    def train(self, site: Site) -> dict[str, float]:
        shared = shared_parameters(site)
        parameters = list(shared.values())
        anchors = [site.start.tensors[name].to(site.device) for name in shared]

        @torch.no_grad()
        def pull_back() -> None:
            if parameters:
                drift = torch._foreach_sub(list(parameters), anchors)
                torch._foreach_add_(gradients_of(parameters), drift, alpha=self.mu)

        return minimise(self, site, pull_back, resumable=type(self).train is Proximal.train)


class FedProx(Proximal, FedAvg):
    name = "fedprox"
