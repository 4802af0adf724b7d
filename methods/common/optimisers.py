"""The optimisers that a run's settings can choose."""

from typing import Any, Literal, Protocol

import torch
from torch import nn

from ...activity import note_optimiser_step


class OptimiserSettings(Protocol):
    @property
    def name(self) -> Literal["sgd", "adam", "adamw"]: ...
    @property
    def momentum(self) -> float: ...
    @property
    def weight_decay(self) -> float: ...


class PlainSgd:
    """SGD without momentum or decay. Building any `torch.optim` optimiser first imports torch's compiler."""

    def __init__(self, parameters: list[nn.Parameter], lr: float) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": lr}]

    def step(self) -> None:
        (group,) = self.param_groups
        moved = [parameter for parameter in group["params"] if parameter.grad is not None]
        if moved:
            with torch.no_grad():
                torch._foreach_add_(moved, [parameter.grad for parameter in moved], alpha=-group["lr"])
        note_optimiser_step()  # as a hook does for torch's optimisers

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is no state."""


Optimiser = torch.optim.Optimizer | PlainSgd


def build_optimiser(parameters: list[nn.Parameter], lr: float, settings: OptimiserSettings) -> Optimiser:
    if settings.name != "sgd":
        adam = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
        return adam(parameters, lr, weight_decay=settings.weight_decay, foreach=True)
    if settings.momentum or settings.weight_decay:
        return torch.optim.SGD(parameters, lr, settings.momentum, weight_decay=settings.weight_decay, foreach=True)
    return PlainSgd(parameters, lr)
