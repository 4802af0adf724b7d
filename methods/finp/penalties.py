"""The two forms of FinP's penalty on a model's sensitivity to its input."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ...settings import SettingError
from ...tasks.common.batching.batches import Batch, targets_in
from ..common.layers import WEIGHT_LAYERS, tensors_in, with_tensor
from ..common.tensors.weights import widen

NO_JACOBIAN = "the model has no input or embedding by which to take a Jacobian; use rownorm"


def log_row_norms(model: nn.Module) -> Tensor:
    """Return ln P, where P is the product over linear and convolution layers of their largest row norms."""
    weights = [widen(layer.weight).flatten(1) for layer in model.modules() if isinstance(layer, WEIGHT_LAYERS)]
    return torch.stack([weight.norm(dim=1).max() for weight in weights]).clamp(min=1e-12).log().sum()


def row_norm_penalty(model: nn.Module, loss: Tensor) -> Tensor:
    """Return sg(loss / P) P, in a form with the same value and gradient that cannot overflow."""
    logarithm = log_row_norms(model)
    return loss.detach() * (1 + logarithm - logarithm.detach())


def traced(model: nn.Module, batch: Batch, logits_of: Callable[[Batch], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the tensor by which the Jacobian is taken, and the logits that follow from it.

    That is the batch's largest input, which passes over masks and lengths. Token ids have no gradient, so the output
    of the first embedding stands in for them. Raises `SettingError` if there is neither.
    """
    tables = [layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    targets = {id(tensor) for tensor in tensors_in(targets_in(batch))}
    inputs = [tensor for tensor in tensors_in(batch) if id(tensor) not in targets]
    # A mask is as large as the token ids that it goes with.
    largest = max(inputs, key=lambda each: (each.numel(), each.is_floating_point() != bool(tables)), default=None)
    if largest is not None and (largest.is_floating_point() or not tables):
        source = (largest if largest.is_floating_point() else largest.float()).detach().requires_grad_()
        return source, logits_of(with_tensor(batch, largest, source.clone()))  # the model may change its input
    embedded: dict[nn.Module, Tensor] = {}

    def keep(table: nn.Module, arguments: object, output: Tensor) -> Tensor:
        embedded.setdefault(table, output.requires_grad_())
        return output.clone()

    with ExitStack() as hooks:
        for table in tables:
            hooks.enter_context(table.register_forward_hook(keep))
        logits = logits_of(batch)
    if not embedded:
        raise SettingError("finp.penalty", NO_JACOBIAN)
    return next(embedded[table] for table in tables if table in embedded), logits


def jacobian_norms(source: Tensor, logits: Tensor, iterations: int, generator: torch.Generator) -> Tensor:
    """Return each record's largest singular value of d logits / d source, by power iteration, ready for `backward`.

    The model must treat records independently, as it does in evaluation mode. If the rows of the two do not pair up,
    as when each token has logits, the one value returned is the largest of any record.
    """
    logits = logits.reshape(len(logits) if len(source) % len(logits) == 0 else 1, -1)
    direction = torch.randn(logits.shape, generator=generator).to(logits)

    def pull_back(direction: Tensor, graph: bool) -> Tensor:
        return torch.autograd.grad(logits, source, direction, True, graph, materialize_grads=True)[0]

    if iterations > 1:
        # J'u is linear in u, so differentiating it by u gives Jv with no forward-mode support from the model.
        first = direction.requires_grad_()
        linear = pull_back(first, graph=True)
        for iteration in range(iterations - 1):
            pulled = pull_back(direction, graph=False) if iteration else linear.detach()
            (pushed,) = torch.autograd.grad(linear, first, pulled, retain_graph=True, materialize_grads=True)
            direction = nn.functional.normalize(pushed, dim=1)
    pulled = pull_back(nn.functional.normalize(direction, dim=1), graph=True)
    norms: Tensor = widen(pulled).reshape(len(logits), -1).norm(dim=1)
    return norms
