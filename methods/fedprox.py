"""FedProx (Li et al., 2020): FedAvg with (mu / 2) ||theta - theta_start||^2 added to the loss."""

import torch
from pydantic import Field

from .base import Site
from .common.gradients import gradients_of, shared_parameters
from .common.training import fit
from .fedavg import FedAvg


class FedProx(FedAvg):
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
            self.adjust_gradients(site)

        return fit(site, lambda batch: self.loss(site, batch), pull_back)
