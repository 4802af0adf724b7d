"""The top eigenvalue and the trace of the loss's Hessian, from Hessian-vector products.

A few products are enough for the eigenvalue: the records are drawn by how much each can curve the loss, and the search
starts from last round's eigenvector and the gradient, both of which already lean towards the answer.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...activity import note_step
from ..common.tensors.weights import widen

Product = Callable[[Tensor], Tensor]
"""From a flat vector v to Hv."""


class Curvature(NamedTuple):
    eigenvalue: float
    """The one of largest magnitude, which can be negative."""
    trace: float


def draw_records(logits: Tensor, targets: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return `count` of the records, and weights under which their sum estimates the mean over all without bias.

    A record's Hessian fades as the model grows sure of it, so its chance follows 1 - p(its class).
    """
    error = -torch.expm1(-nn.functional.cross_entropy(logits.double(), targets, reduction="none"))
    error = error.nan_to_num(1) + 1e-12
    error, order = error.sort(descending=True, stable=True)
    # The scale at which the chances, capped at 1, add up to `count`.
    tails = error.flip(0).cumsum(0).flip(0)[:count]
    chances = (error * ((count - torch.arange(count)) / tails).max()).clamp(max=1)
    # Evenly spaced picks along the classes give each class its due share.
    by_class = targets[order].argsort(stable=True)
    order, chances = order[by_class], chances[by_class]
    marks = torch.arange(count) + torch.rand((), dtype=torch.float64, generator=generator)
    picked = torch.searchsorted(chances.cumsum(0), marks).clamp(max=len(order) - 1)
    return order[picked], (1 / (chances[picked] * len(order))).float()


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([widen(tensor.to_dense()).reshape(-1) for tensor in tensors])


def differentiate(loss: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, Product]:
    """Return the gradient, and the function that multiplies by the Hessian. One graph serves all the products."""
    gradient = _flat(torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True))

    def product(vector: Tensor) -> Tensor:
        note_step()
        return _flat(torch.autograd.grad(gradient, parameters, vector, retain_graph=True, materialize_grads=True))

    return gradient.detach(), product


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return (2 * torch.randint(2, like.shape, generator=generator) - 1).to(like)


def warm_start(gradient: Tensor, last_eigenvector: Tensor | None) -> Tensor:
    """Return the vector that the search for the top eigenvector starts from."""
    start = nn.functional.normalize(gradient, dim=0, eps=1e-30)
    if last_eigenvector is None:
        return start
    last = last_eigenvector.to(start)
    return start + (last if last @ start >= 0 else -last)


def top_eigenvalue(product: Product, start: Tensor, steps: int, generator: torch.Generator) -> tuple[float, Tensor]:
    """Return the Hessian's eigenvalue of largest magnitude and its eigenvector, by Lanczos steps.

    Those get more from each product than power iteration does.
    """

    def orthogonal_part(vector: Tensor) -> Tensor:
        return vector - (basis @ vector) @ basis

    steps = min(steps, len(start))
    basis, projected = start.new_zeros(steps, len(start)), start.new_zeros(steps, steps)
    vector = start
    for step in range(steps):
        fresh = orthogonal_part(vector)
        if fresh.norm() <= 1e-4 * vector.norm():  # the span is closed under H, so go on in a new direction
            fresh = orthogonal_part(_signs(start, generator))
        basis[step] = nn.functional.normalize(orthogonal_part(fresh), dim=0, eps=1e-30)
        vector = product(basis[step])
        projected[step] = basis @ vector
    if not projected.isfinite().all():
        return math.nan, torch.zeros_like(start)
    values, vectors = torch.linalg.eigh(projected, UPLO="L")
    top = values.abs().argmax()
    return float(values[top]), vectors[:, top] @ basis


def hutchinson_trace(product: Product, like: Tensor, probes: int, generator: torch.Generator) -> float:
    """Return Hutchinson's estimate of the Hessian's trace, from probes of random signs."""
    return sum(float(probe @ product(probe)) for probe in (_signs(like, generator) for _ in range(probes))) / probes
