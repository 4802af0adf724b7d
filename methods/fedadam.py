"""FedAdam (Reddi et al., 2021, Algorithm 2): Adam on the round's change, d = aggregate - theta.

m      = beta1 m + (1 - beta1) d
v      = beta2 v + (1 - beta2) d^2
theta += lr m / (sqrt(v) + tau)

As in the paper, there is no bias correction. v begins at 0, as in Flower and FLamby, where the paper has tau^2.
"""

from pydantic import Field
from torch import Tensor

from .composition.outer import ElementwiseOptimiser
from .fedavg import FedAvg


class Adam(ElementwiseOptimiser):
    name = "adam"
    moments = ("m", "v")

    lr: float = Field(0.03, gt=0)
    """The outer learning rate, which is about how far a weight that keeps changing one way moves in a round."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of the mean change."""
    beta2: float = Field(0.99, ge=0, lt=1)
    """The decay of the mean squared change."""
    tau: float = Field(1e-3, gt=0)
    """Added to the root of the mean squared change. The smaller it is, the more alike all weights' steps are."""

    def update_second_moment(self, v: Tensor, square: Tensor) -> None:
        """Move v, in place, towards the squared change."""
        v.lerp_(square, 1 - self.beta2)

    def step(self, change: Tensor, *moments: Tensor) -> Tensor:
        m, v = moments
        m.lerp_(change, 1 - self.beta1)
        self.update_second_moment(v, change.square())
        return self.lr * m / (v.sqrt() + self.tau)


class FedAdam(Adam, FedAvg):
    name = "fedadam"
