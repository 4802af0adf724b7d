"""The learning rate of a run in which neither the user, the task nor the method gave one.

It depends on the model and the optimiser and on no site's rows, so the sites of a cluster each come to the same one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...tasks.base import Task
from ...tasks.common.plugins import is_user_code
from ...tasks.common.randomness import generators_kept
from ..config.schema import Config

ADAPTIVE, ADAPTIVE_PRETRAINED, SGD_PRETRAINED = 1e-3, 1e-4, 1e-2
ADAPTIVE_KINDS = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SparseAdam")
"""Torch's optimisers that move each weight by about the rate, whatever the size of its gradient."""
PRETRAINED_SHARE = 0.25
"""A model counts as pretrained if more than this share of its trainable weights is the same in every build."""


@dataclass(frozen=True)
class Rate:
    lr: float
    notice: str
    """What to tell the user."""


def default_rate(config: Config, task: Task, model: nn.Module) -> Rate | None:
    """Return the rate that suits this model and optimiser, or None if the usual default does.

    `model` is what `task.model()` gave, before any forward pass. A user's own is built once more, so call this inside
    `blame_user_code`. The global random generators are left as they were.
    """
    name, momentum = str(config.optimiser.name), config.optimiser.momentum
    with generators_kept():
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if trained and (own := task.optimiser(trained, config.lr)):
            if own.param_groups[0]["lr"] != config.lr:
                return None  # the task's optimiser has a rate of its own
            name, momentum = type(own).__name__, own.param_groups[0].get("momentum", 0.0)
        is_adaptive = name.lower() in map(str.lower, ADAPTIVE_KINDS)
        is_users = is_user_code(config.task) or is_user_code(config.model or "")
        if is_users and (is_adaptive or name.lower() == "sgd") and is_pretrained(model, task.model):
            # Momentum lengthens each step by 1 / (1 - momentum).
            lr = ADAPTIVE_PRETRAINED if is_adaptive else float(f"{SGD_PRETRAINED * (1 - momentum):.2g}")
            return Rate(lr, f"the model is pretrained, so the learning rate is {lr:g}; --lr sets another")
    return (
        Rate(ADAPTIVE, f"the learning rate is {ADAPTIVE:g}, to suit {name}; --lr sets another") if is_adaptive else None
    )


def is_pretrained(model: nn.Module, build: Callable[[], nn.Module]) -> bool:
    """Return whether many of the model's trainable weights are the same when it is built with other random numbers."""
    with _OtherRandomNumbers():
        twin = _weight_matrices(build())
    own = _weight_matrices(model)
    same = sum(weight.numel() for name, weight in own.items() if name in twin and torch.equal(weight, twin[name]))
    return same > PRETRAINED_SHARE * sum(weight.numel() for weight in own.values())


def _weight_matrices(model: nn.Module) -> dict[str, Tensor]:
    """Return the trainable weight matrices, without those that start as a constant or an identity."""
    built = ((name, value) for name, value in model.named_parameters() if not nn.parameter.is_lazy(value))
    matrices = {name: value.detach() for name, value in built if value.requires_grad and value.ndim > 1}
    return {name: value for name, value in matrices.items() if _has_three_values(value.flatten())}


def _has_three_values(values: Tensor) -> bool:
    others = values[values != values[:1]]
    return bool((others != others[:1]).any())


class _OtherRandomNumbers(TorchFunctionMode):
    """Seeds torch before each of its calls, since a function that builds a new model may set a seed of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._seeds = count(2**31)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        (kwargs.get("generator") or torch.default_generator).manual_seed(next(self._seeds))
        return function(*args, **kwargs)
