"""For methods that add a term of their own to the gradients."""

import torch
from torch import Tensor, nn

from .site import Site


def shared_parameters(site: Site) -> dict[str, nn.Parameter]:
    """Return, by name, the parameters that are trained and leave the node."""
    shared = site.start.tensors
    return {name: value for name, value in site.model.named_parameters() if value.requires_grad and name in shared}


def gradients_of(parameters: list[nn.Parameter]) -> list[Tensor]:
    """Return their gradients, to be changed in place. A parameter that the batch did not reach gets zeros."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        gradients.append(parameter.grad)
    return gradients
