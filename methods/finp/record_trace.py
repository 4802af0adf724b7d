"""The Hessian's trace for ReLU networks, record by record, which is far steadier than probing all records at once.

Where the logits are piecewise linear in each parameter, the trace is sum_i E |J_i' s_i|^2. J_i is record i's
d logits / d parameters, and s_i is a probe whose covariance is the loss's Hessian by the logits. One backward pass
gives every record's J_i' s_i in linear and convolution layers. For other parameters only the sum over the records is
at hand, and its square has the same expectation.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..common.tensors.weights import widen

CONVOLUTIONS = {nn.Conv1d: torch.conv1d, nn.Conv2d: torch.conv2d, nn.Conv3d: torch.conv3d}
FLOATS_AT_ONCE = 2**22
PIECEWISE_LINEAR = re.compile(
    r"(Addmm|Mm|Convolution|(Native|Cudnn)BatchNorm|Relu|LeakyRelu|Hardtanh|.*Pool\dD.*|Add|Mean|Sum|Cat|Clone|ToCopy"
    r"|T|Transpose|Permute|Squeeze|Unsqueeze|View|UnsafeView|ReshapeAlias|Slice|Select)Backward\d"
)
"""Autograd's names for such operations. BatchNorm is one in evaluation mode."""

Passes = dict[Any, list[tuple[Tensor, Tensor]]]
"""By layer, the input and the output of each call."""


def is_piecewise_linear(logits: Tensor) -> bool:
    """Return whether the logits come from piecewise linear operations alone, with each parameter used once."""
    waiting: list[Any] = [logits.grad_fn]
    seen = set()
    while waiting:
        if (step := waiting.pop()) is None:
            continue
        is_parameter = hasattr(step, "variable")
        if step in seen if is_parameter else not PIECEWISE_LINEAR.fullmatch(step.name()):
            return False
        if step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return True


@contextmanager
def watching(model: nn.Module) -> Iterator[Passes]:
    """Record the passes through the layers whose gradients can be split by record."""
    passes: Passes = defaultdict(list)

    def note(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
        passes[layer].append(((args[0] if args else kwargs["input"]).detach(), output))
        return output.clone()  # the next layer may work in place

    with ExitStack() as hooks:
        for layer in model.modules():
            is_plain = type(layer) in (nn.Linear, *CONVOLUTIONS) and getattr(layer, "padding_mode", "zeros") == "zeros"
            if is_plain and all(parameter.requires_grad for parameter in layer.parameters()):
                hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        yield passes


def _weight_gradients(layer: Any, inputs: Tensor, errors: Tensor) -> Tensor:
    """Return each record's gradient of the layer's weight, in no particular shape."""
    if isinstance(layer, nn.Linear):
        return inputs.flatten(1, -2).mT @ errors.flatten(1, -2)
    # The records go side by side, as the groups of one convolution.
    weights = inputs.new_zeros(len(inputs) * layer.out_channels, *layer.weight.shape[1:]).requires_grad_()
    shape = layer.stride, layer.padding, layer.dilation, len(inputs) * layer.groups
    outputs = CONVOLUTIONS[type(layer)](inputs.flatten(0, 1)[None], weights, None, *shape)
    return torch.autograd.grad(outputs, weights, errors.flatten(0, 1)[None])[0]


def _squared_gradients(layer: Any, inputs: Tensor, errors: Tensor) -> Tensor:
    """Return the sum over the records of the squared norm of each one's gradient in this layer."""
    has_bias = layer.bias is not None
    if inputs.ndim == 2:
        return (inputs.square().sum(1) + has_bias) @ errors.square().sum(1)
    by_channel = errors.movedim(-1, 1) if isinstance(layer, nn.Linear) else errors
    total: Tensor = has_bias * by_channel.flatten(2).sum(2).square().sum()
    step = max(1, FLOATS_AT_ONCE // layer.weight.numel())
    for some in zip(inputs.split(step), errors.split(step), strict=True):
        total = total + _weight_gradients(layer, *some).square().sum()
    return total


def _logit_probes(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return random rows with covariance diag(p) - pp', each scaled to its root mean square length."""
    chances = logits.detach().cpu().double().softmax(1)
    probes = chances.sqrt() * torch.randn(chances.shape, generator=generator)
    probes -= chances * probes.sum(1, keepdim=True)
    lengths = (chances * (1 - chances)).sum(1, keepdim=True).sqrt()
    return nn.functional.normalize(probes, dim=1, eps=1e-300) * lengths


def trace_by_record(
    logits: Tensor, weights: Tensor, passes: Passes, parameters: list[nn.Parameter], generator: torch.Generator
) -> float:
    """Return the Hessian's trace for the weighted sum of these logits' cross-entropies."""
    layers = {layer: calls[0] for layer, calls in passes.items() if [len(call[0]) for call in calls] == [len(logits)]}
    covered = {parameter for layer in layers for parameter in layer.parameters()}
    sources = [output for _, output in layers.values()] + [each for each in parameters if each not in covered]
    probes = (_logit_probes(logits, generator) * weights[:, None].sqrt()).to(logits)
    found = torch.autograd.grad(logits, sources, probes, retain_graph=True, materialize_grads=True)
    errors = [widen(gradient.to_dense()) for gradient in found]
    squares = [_squared_gradients(layer, widen(layers[layer][0]), errors.pop(0)) for layer in layers]
    return float(sum(squares) + sum(gradient.square().sum() for gradient in errors))
