"""FedYogi (Reddi et al., 2021, Algorithm 2): FedAdam with a second moment that moves by additive steps.

m      = beta1 m + (1 - beta1) d,  where d = aggregate - theta
v      = v - (1 - beta2) d^2 sign(v - d^2)
theta += lr m / (sqrt(v) + tau)

So v falls slowly when the changes become small, and the steps do not then grow as fast as Adam's.
"""

from torch import Tensor

from .fedadam import Adam
from .fedavg import FedAvg


class Yogi(Adam):
    name = "yogi"

    def update_second_moment(self, v: Tensor, square: Tensor) -> None:
        v.addcmul_(square, (square - v).sign_(), value=1 - self.beta2)


class FedYogi(Yogi, FedAvg):
    name = "fedyogi"
