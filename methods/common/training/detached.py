"""The error for a loss that has no gradient, which torch would word without any of the user's lines."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....errors import InputError
from ....tasks.common.hooks import where


def differentiable(hook: Callable[..., Any], loss: Tensor) -> Tensor:
    """Return the training loss that a hook gave. Raises an `InputError` if it cannot be backpropagated."""
    if loss.requires_grad:
        return loss
    raise InputError(
        f"{where(hook)} gave a loss that depends on no trainable weight; look there and in the model's forward for "
        "detach(), item(), argmax(), torch.tensor() or no_grad()"
    )
