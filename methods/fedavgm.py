"""FedAvgM (Hsu et al., 2019): momentum on the round's change, d = aggregate - theta.

m      = beta m + d
theta += lr m                with `momentum`
theta += lr (d + beta m)     with `nesterov`, as in DiLoCo (Douillard et al., 2023)
"""

from pydantic import Field
from torch import Tensor

from .composition.outer import ElementwiseOptimiser
from .fedavg import FedAvg


class Momentum(ElementwiseOptimiser):
    name = "momentum"
    moments = ("m",)

    lr: float = Field(1.0, gt=0)
    """The outer learning rate."""
    beta: float = Field(0.7, ge=0, lt=1)
    """The share of the momentum that is kept from one round to the next."""

    def step(self, change: Tensor, *moments: Tensor) -> Tensor:
        (m,) = moments
        return self.lr * m.mul_(self.beta).add_(change)


class Nesterov(Momentum):
    name = "nesterov"

    lr: float = Field(0.7, gt=0)
    beta: float = Field(0.9, ge=0, lt=1)

    def step(self, change: Tensor, *moments: Tensor) -> Tensor:
        return self.lr * change + self.beta * super().step(change, *moments)


class FedAvgM(Momentum, FedAvg):
    name = "fedavgm"
