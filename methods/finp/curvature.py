"""The top eigenvalue and the trace of the loss's Hessian, from a few Hessian-vector products.

Three things make a few enough. The records are drawn by how much each can curve the loss. The eigenvalue comes from
Lanczos steps that start at the gradient, which already leans towards the top eigenvectors. The trace is exact within
the span of those steps, so that Hutchinson's random probes have only the flat remainder to estimate.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..weights import widen

Product = Callable[[Tensor], Tensor]
"""From a flat vector v to Hv."""


class Curvature(NamedTuple):
    eigenvalue: float
    """The one of largest magnitude, which can be negative."""
    trace: float


def draw_records(logits: Tensor, targets: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """At most `count` records, and weights under which their sum estimates the mean over all without bias.

    A record's Hessian fades as the model grows sure of it, so its chance follows 1 - p(its class).
    """
    doubt = -torch.expm1(-nn.functional.cross_entropy(logits.double(), targets, reduction="none")) + 1e-12
    if len(doubt) <= count or not doubt.isfinite().all():
        return torch.arange(len(doubt))[:count], torch.full((min(count, len(doubt)),), 1 / len(doubt))
    doubt, order = doubt.sort(descending=True, stable=True)
    # The scale at which the chances, capped at 1, add up to `count`.
    tails = doubt.flip(0).cumsum(0).flip(0)[:count]
    chances = (doubt * ((count - torch.arange(count)) / tails).max()).clamp(max=1)
    # Evenly spaced picks along the classes give each class its due share.
    by_class = targets[order].argsort(stable=True)
    order, chances = order[by_class], chances[by_class]
    marks = torch.arange(count) + torch.rand((), dtype=torch.float64, generator=generator)
    picked = torch.searchsorted(chances.cumsum(0), marks).clamp(max=len(order) - 1)
    return order[picked], (1 / (chances[picked] * len(order))).float()


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([widen(tensor.to_dense()).reshape(-1) for tensor in tensors])


def differentiate(loss: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, Product]:
    """The gradient, and the product with the Hessian. One graph serves all the products."""
    gradient = _flat(torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True))

    def product(vector: Tensor) -> Tensor:
        return _flat(torch.autograd.grad(gradient, parameters, vector, retain_graph=True, materialize_grads=True))

    return gradient.detach(), product


def estimate(product: Product, start: Tensor, steps: int, probes: int, generator: torch.Generator) -> Curvature:
    def signs() -> Tensor:
        return torch.randint(2, start.shape, generator=generator, dtype=start.dtype).mul_(2).sub_(1).to(start.device)

    def beyond(basis: Tensor, vector: Tensor) -> Tensor:
        return vector - (basis @ vector) @ basis

    steps = min(steps, len(start))
    basis, projected = start.new_zeros(steps, len(start)), start.new_zeros(steps, steps)
    vector = start
    for step in range(steps):
        fresh = beyond(basis, vector)
        if fresh.norm() <= 1e-4 * vector.norm():  # the span is closed under H, so go on in a new direction
            fresh = beyond(basis, signs())
        basis[step] = nn.functional.normalize(beyond(basis, fresh), dim=0, eps=1e-30)
        vector = product(basis[step])
        projected[step] = basis @ vector
    if not projected.isfinite().all():
        return Curvature(math.nan, math.nan)
    eigenvalues = torch.linalg.eigvalsh(projected, UPLO="L")
    remainder = [float(probe @ product(probe)) for probe in (beyond(basis, signs()) for _ in range(probes))]
    return Curvature(max(eigenvalues.tolist(), key=abs), float(projected.trace()) + sum(remainder) / probes)
