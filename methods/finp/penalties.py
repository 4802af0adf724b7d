"""The two forms of FinP's penalty on how sharply a model answers to its input."""

import torch
from torch import Tensor, nn

from ..common.weights import widen

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def log_row_norms(model: nn.Module) -> Tensor:
    """ln P, where P is the product over linear and convolution layers of the largest norm of a row of weights."""
    weights = [widen(layer.weight).flatten(1) for layer in model.modules() if isinstance(layer, WEIGHT_LAYERS)]
    return torch.stack([weight.norm(dim=1).max() for weight in weights]).clamp(min=1e-12).log().sum()


def row_norm_penalty(model: nn.Module, loss: Tensor) -> Tensor:
    """sg(loss / P) P, in a form with the same value and gradient that cannot overflow."""
    logarithm = log_row_norms(model)
    return loss.detach() * (1 + logarithm - logarithm.detach())


def _traced(model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """What the Jacobian is taken by, and the logits. Token ids have no gradient, so their embeddings stand in."""
    tables = [layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    if inputs.is_floating_point() or not tables:
        source = (inputs if inputs.is_floating_point() else inputs.float()).detach().requires_grad_()
        return source, model(source.clone())  # the copy lets a model work on its input in place
    embedded: list[Tensor] = []

    def keep(layer: nn.Module, arguments: object, output: Tensor) -> Tensor:
        embedded.append(output.requires_grad_())
        return output.clone()

    with tables[0].register_forward_hook(keep):
        logits = model(inputs)
    return embedded[0], logits


def jacobian_norms(model: nn.Module, inputs: Tensor, iterations: int, generator: torch.Generator) -> Tensor:
    """Each record's largest singular value of d logits / d input, by power iteration, ready for `backward`.

    The model must treat records apart from one another, as it does in evaluation mode.
    """
    source, logits = _traced(model, inputs)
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
    norms: Tensor = widen(pulled).reshape(len(inputs), -1).norm(dim=1)
    return norms
