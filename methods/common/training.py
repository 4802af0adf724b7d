"""The one training loop."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ...tasks.base import Batch
from ...tasks.batches import batch_length, to_device
from ...tasks.steps import Criterion, run_step, runs_plainly
from .fast_step import Chain
from .optimisers import PlainSgd
from .progress import Loop as Loop

if TYPE_CHECKING:
    from ..base import Site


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
    if site.epochs and type(site.optimiser) is PlainSgd and runs_plainly(site.task):
        (group,) = site.optimiser.param_groups
        chain = Chain(site.model.train(), group["params"], criterion)
        if chain.links:
            return run_epochs(site, lambda batch: chain.descend(batch, group["lr"]))
    return fit(site, lambda batch: run_step(site.task, site.model, batch, criterion).loss, lambda: None)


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
            if has_batch_norm and batch_length(batch) == 1 < site.batch_size:
                continue  # one sample left over has no batch statistics
            value = backpropagate(to_device(batch, site.device))
            site.optimiser.step()
            for parameter in parameters:
                parameter.grad = None
            losses.append(value.detach())
    if not losses:
        return {"steps": 0}
    return {"steps": len(losses), "loss": math.fsum(torch.stack(losses).tolist()) / len(losses)}
