"""For trainers that look inside a model: its layers, their calls, and the tensors that they take and return."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...tasks.common.batching.nests import leaves, map_tensors

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def channel_axis(layer: nn.Module) -> int:
    """Return the axis of the layer's inputs and outputs that holds their features."""
    return -1 if isinstance(layer, nn.Linear | nn.LayerNorm) else 1


def is_trained(layer: nn.Module) -> bool:
    """Return whether any of the layer's parameters is not frozen."""
    return any(parameter.requires_grad for parameter in layer.parameters())


def tensors_in(nest: Any) -> list[Tensor]:
    """Return the tensors in any nest of lists and mappings, in order."""
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Tensor)]


def main_tensor(nest: Any) -> Tensor | None:
    """Return the first tensor that has an axis. In a model's outputs, that passes over a loss which comes first."""
    return next((tensor for tensor in tensors_in(nest) if tensor.ndim), None)


def with_tensor(nest: Any, old: Tensor, new: Tensor) -> Any:
    """Return a copy of the nest in which one tensor is replaced."""
    return map_tensors(nest, lambda tensor: new if tensor is old else tensor)


def full_precision(device: torch.device) -> torch.autocast:
    """Return a context that suspends autocast, for a term that is too delicate for 16 bits."""
    return torch.autocast(device.type, enabled=False)


class Call(NamedTuple):
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """Those by position, and those by keyword."""
    output: Tensor
    """A copy of the main tensor of its outputs, which a later layer may change in place."""


@contextmanager
def recording_calls(layer: nn.Module) -> Iterator[list[Call]]:
    """Yield a list that gains an entry for each call of the layer."""
    calls: list[Call] = []

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
        if (output := main_tensor(outputs)) is not None:
            calls.append(Call((args, kwargs), output.clone()))

    with layer.register_forward_hook(record, with_kwargs=True):
        yield calls
