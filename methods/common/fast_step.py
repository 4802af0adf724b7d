"""Plain SGD on a stack of dense layers without autograd, whose bookkeeping is a third of a small model's step.

A `Sequential` is cut in three. The *head* has nothing to train. The *chain* is the layers after it that have a link
below. The *tail* is the rest, perhaps nothing, and is left to autograd and the optimiser. A link runs its layer and
returns the way back, which takes the gradient of the output, moves the layer's parameters and gives the gradient of
the input. A weight's gradient is never stored: the product that would make it adds straight into the weight.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...tasks.base import Batch
from ...tasks.steps import Criterion
from .dropout import FastDropout, Masks
from .side_effects import is_untouched

Back = Callable[[Tensor], Tensor]
Link = Callable[[Tensor, float], tuple[Tensor, Back]]
"""Takes the layer's input and the learning rate."""

MEAN, IGNORED = 1, -100  # the defaults of `cross_entropy`, as its kernels spell them
aten = torch.ops.aten
_batch_norm_backward: Callable[..., tuple[Tensor, ...]] = aten.native_batch_norm_backward.default
_ONE = torch.ones((), dtype=torch.float32)


def _linear(layer: nn.Linear, first: bool) -> Link:
    weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()
    transposed = weight.t()

    def link(inputs: Tensor, rate: float) -> tuple[Tensor, Back]:
        def back(gradient: Tensor) -> Tensor:
            onward = gradient if first else gradient.mm(weight)  # nothing reads the first link's
            weight.addmm_(gradient.t(), inputs, alpha=-rate)
            if bias is not None:
                bias.add_(gradient.sum(0), alpha=-rate)
            return onward

        outputs = inputs.mm(transposed)
        return outputs if bias is None else outputs.add_(bias), back

    return link


def _batch_norm(layer: Any) -> Link:
    weight, bias, seen = layer.weight.detach(), layer.bias.detach(), layer.num_batches_tracked.numpy()
    running, momentum, eps = (layer.running_mean, layer.running_var), layer.momentum, layer.eps

    def link(inputs: Tensor, rate: float) -> tuple[Tensor, Back]:
        seen[()] += 1  # through NumPy, as even this takes torch 1% of a step
        outputs, *moments = torch.native_batch_norm(inputs, weight, bias, *running, True, momentum, eps)

        def back(gradient: Tensor) -> Tensor:
            onward, of_weight, of_bias = _batch_norm_backward(
                gradient, inputs, weight, *running, *moments, True, eps, (True, True, True)
            )
            weight.add_(of_weight, alpha=-rate)
            bias.add_(of_bias, alpha=-rate)
            return onward

        return outputs, back

    return link


def _relu(inputs: Tensor, rate: float) -> tuple[Tensor, Back]:
    outputs = inputs.relu()
    return outputs, lambda gradient: aten.threshold_backward.default(gradient, outputs, 0)


def _dropout(masks: Masks, inputs: Tensor, rate: float) -> tuple[Tensor, Back]:
    mask = masks.take(*inputs.shape)
    return inputs * mask, mask.mul_


def _cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and its gradient, by the kernels that autograd would call."""
    logs = logits.log_softmax(1)
    loss, count = aten.nll_loss_forward.default(logs, targets, None, MEAN, IGNORED)
    gradient = aten.nll_loss_backward.default(_ONE, logs, targets, None, MEAN, IGNORED, count)
    return loss, torch._log_softmax_backward_data(gradient, logs, 1, logs.dtype)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential and is_untouched(module):
        for child in module:
            yield from _layers(child)
    else:
        yield module


def _is_movable(parameter: Tensor) -> bool:
    plain = type(parameter) is nn.Parameter and parameter.device.type == "cpu" and parameter.dtype == torch.float32
    hooked = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    return plain and parameter.requires_grad and parameter.grad is None and not hooked


def _links(layers: list[nn.Module], trained: list[nn.Parameter]) -> Iterator[Link]:
    """Up to the first layer that has none. Types are matched exactly, since a subclass may compute anything."""
    free = {parameter.data_ptr(): parameter for parameter in trained if _is_movable(parameter)}

    def claim(*moved: Tensor | None) -> bool:
        """Each parameter is claimed once: a second link would move it before the first had read it."""
        return all(free.pop(own.data_ptr(), None) is own for own in moved if own is not None)

    for index, layer in enumerate(layers):
        if not is_untouched(layer):
            return
        if type(layer) is nn.Linear and claim(layer.weight, layer.bias):
            yield _linear(layer, first=index == 0)
        elif type(layer) is nn.BatchNorm1d and _is_usual(layer) and claim(layer.weight, layer.bias):
            yield _batch_norm(layer)
        elif type(layer) is nn.ReLU:
            yield _relu
        elif type(layer) is FastDropout and layer.masks:
            yield partial(_dropout, Masks(layer.p))
        else:
            return


def _is_usual(norm: nn.BatchNorm1d) -> bool:
    parts = norm.weight, norm.bias, norm.running_mean, norm.num_batches_tracked, norm.momentum
    return norm.training and norm.track_running_stats and all(part is not None for part in parts)


def _is_table(inputs: Tensor) -> bool:
    """Whether the links can take this batch. Any other goes through autograd, which also words the errors."""
    dense = type(inputs) is Tensor and inputs.layout == torch.strided and inputs.dtype == torch.float32
    return dense and inputs.ndim == 2 and inputs.shape[0] > 1 and not inputs.requires_grad


def _through(layers: list[nn.Module], inputs: Tensor) -> Tensor:
    for layer in layers:
        inputs = layer(inputs)
    return inputs


class Chain:
    """Good for one round of a model in training mode, as it holds the tensors that the model has now."""

    def __init__(self, model: nn.Module, trained: list[nn.Parameter], criterion: Criterion) -> None:
        layers = list(_layers(model))
        self._head = list(takewhile(lambda layer: not any(own.requires_grad for own in layer.parameters()), layers))
        self._rest = layers[len(self._head) :]
        self.links = [] if torch.is_autocast_enabled("cpu") else list(_links(self._rest, trained))
        self._tail = self._rest[len(self.links) :]
        self._criterion = criterion

    def descend(self, batch: Batch, rate: float) -> Tensor:
        """Returns the loss. The chain's parameters have then moved, and all others have their gradients."""
        values, targets = _through(self._head, batch[0]), batch[1]
        if not _is_table(values):
            return self._by_autograd(self._rest, values, targets)
        backs = []
        with torch.inference_mode():
            for link in self.links:
                values, back = link(values, rate)
                backs.append(back)
            loss, gradient = self._loss_and_gradient(values, targets)
            while backs and gradient is not None:
                gradient = backs.pop()(gradient)
        return loss

    def _loss_and_gradient(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._criterion is cross_entropy and not self._tail and not targets.is_floating_point():
            return _cross_entropy(outputs, targets)
        with torch.inference_mode(False):
            leaf = outputs.clone().requires_grad_()  # autograd takes no tensor that was made in inference mode
            return self._by_autograd(self._tail, leaf.clone(), targets), leaf.grad  # the tail may work in place

    def _by_autograd(self, layers: list[nn.Module], inputs: Tensor, targets: Tensor) -> Tensor:
        loss = self._criterion(_through(layers, inputs), targets)
        loss.backward()
        return loss
