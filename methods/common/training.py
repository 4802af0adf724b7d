"""The one training loop, and the optimisers that it can use."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch
from torch import Tensor, nn

from ...activity import note_optimiser_step
from ...tasks.base import Batch
from .fast_step import Chain, Criterion

if TYPE_CHECKING:
    from ..base import Site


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


def fit(site: "Site", loss: Callable[[Batch], Tensor], adjust: Callable[[], None]) -> dict[str, float]:
    """Train the site's model for a round's epochs. Returns the number of steps and their mean loss."""

    def backpropagate(batch: Batch) -> Tensor:
        value = loss(batch)
        value.backward()
        adjust()
        return value

    return run_epochs(site, backpropagate)


def fit_outputs(site: "Site", criterion: Criterion) -> dict[str, float]:
    """`fit` for a loss of the model's outputs alone, with gradients that nobody reads. That allows a faster step."""
    if site.epochs and type(site.optimiser) is PlainSgd:
        (group,) = site.optimiser.param_groups
        chain = Chain(site.model.train(), group["params"], criterion)
        if chain.links:
            return run_epochs(site, lambda batch: chain.descend(batch, group["lr"]))
    return fit(site, lambda batch: criterion(site.model(batch[0]), batch[1]), lambda: None)


def run_epochs(site: "Site", backpropagate: Callable[[Batch], Tensor]) -> dict[str, float]:
    if not site.epochs:
        return {"steps": 0}
    site.model.train()
    parameters = [*site.model.parameters(), *site.private.parameters()]
    has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in site.model.modules())
    generator = site.generator("batches")
    losses = []
    for _ in range(site.epochs):
        for batch in site.task.batches(site.data.train, site.batch_size, generator):
            if has_batch_norm and len(batch[0]) == 1 < site.batch_size:
                continue  # one sample left over has no batch statistics
            value = backpropagate(batch if site.device.type == "cpu" else [tensor.to(site.device) for tensor in batch])
            site.optimiser.step()
            for parameter in parameters:
                parameter.grad = None
            losses.append(value.detach())
    if not losses:
        return {"steps": 0}
    return {"steps": len(losses), "loss": math.fsum(torch.stack(losses).tolist()) / len(losses)}
