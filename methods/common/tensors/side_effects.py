"""What a forward pass may do besides computing its outputs.

It may write to the model's own tensors, as `Embedding(max_norm=...)` and weight clamping do. A write through `.data`
leaves no trace, and may happen for one input in a thousand, so no trial can rule it out. Only known layers are trusted.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .frozen import FrozenChangedError, changed_tensors, digest, is_dense, marked_frozen

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
PACKAGE = __name__.partition(".")[0]
KNOWN_LAYERS = ("torch.nn.modules.", f"{PACKAGE}.tasks.", f"{PACKAGE}.methods.")
SMALL_TENSOR = 1 << 14
"""Up to this many bytes, a frozen tensor is saved like any other: that is cheap, and lets a rare write be undone."""


def is_untouched(module: nn.Module) -> bool:
    """Return whether calling it runs its class's `forward` and nothing else."""
    hooked = any(getattr(module, kind) or getattr(nn.modules.module, "_global" + kind) for kind in HOOKS)
    return not hooked and "forward" not in vars(module)


def _is_known(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith(KNOWN_LAYERS)


def only_reads_parameters(model: nn.Module) -> bool:
    """Return whether all of the model's layers are known never to write to a parameter or to replace a tensor."""
    return all(
        _is_known(layer) and is_untouched(layer) and vars(layer).get("max_norm") is None for layer in model.modules()
    )


def _frozen_tensors(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True) if (names := marked_frozen(model)) else {}
    return {name: tensor for name in names if is_dense(tensor := state.get(name))}


class SavedTensors:
    """A copy of a model's parameters, buffers and plain attributes, to see what a pass has changed and to undo that.

    Large tensors that are marked as frozen are left out. Their digests show a change later.
    """

    def __init__(self, model: nn.Module, with_parameters: bool = True) -> None:
        own = {path: vars(layer) for path, layer in model.named_modules() if not _is_known(layer)}
        frozen = {id(tensor) for tensor in _frozen_tensors(model).values() if tensor.nbytes > SMALL_TENSOR}
        self._saved = [
            (f"{path}.{key}".lstrip("."), owner, key, tensor, tensor.detach(), tensor.detach().clone())
            for path, layer in model.named_modules()
            for owner in (layer._parameters if with_parameters else {}, layer._buffers, own.get(path, {}))
            for key, tensor in owner.items()
            if is_dense(tensor) and id(tensor) not in frozen
        ]
        self._attributes = [(path, owner, dict(owner)) for path, owner in own.items()]
        # A model may note in a flag that it has filled a tensor, and must then fill it again.
        attributes = ((layer, key, value) for layer in model.modules() for key, value in vars(layer).items())
        self._flags = [(layer, key) for layer, key, value in attributes if value is False and key != "training"]

    def restore(self, resized: bool = True) -> list[str]:
        """Put back what has changed, and return its names. Unless `resized`, one of another size stays as it is."""
        changed = []
        for name, owner, key, tensor, memory, values in self._saved:
            now: Any = owner.get(key)
            is_in_place = now is tensor and now.is_set_to(memory)
            is_intact = torch.equal(memory, values) or memory.allclose(values, 0, 0, equal_nan=True)
            is_resized = not isinstance(now, Tensor) or (now.shape, now.dtype) != (values.shape, values.dtype)
            if (is_in_place and is_intact) or (is_resized and not resized):
                continue
            changed.append(name)
            if not is_intact:
                memory.copy_(values)
            tensor.data = memory
            owner[key] = tensor
        changed += self._restore_attributes() if resized else []
        for layer, key in self._flags if changed else ():
            setattr(layer, key, False)
        return changed

    def _restore_attributes(self) -> list[str]:
        """Put back the numbers, and take away the numbers and tensors that a pass has added."""
        changed = []
        for path, owner, before in self._attributes:
            for key, now in list(owner.items()):
                old = before.get(key)
                is_state = isinstance(now, Tensor | Real) and not isinstance(now, bool) and not isinstance(old, Tensor)
                if is_state and now is not old and (isinstance(now, Tensor) or now != old):
                    changed.append(f"{path}.{key}".lstrip("."))
                    owner.update({key: old}) if key in before else owner.pop(key)
        return changed


@contextmanager
def left_unchanged(model: nn.Module) -> Iterator[None]:
    """Undo what trial passes do to the model's tensors. Those that a first pass creates or sizes stay as they are.

    Raises `FrozenChangedError` if the passes change a tensor that is marked as frozen.
    """
    saved = SavedTensors(model, with_parameters=not only_reads_parameters(model))
    digests = {name: digest(tensor) for name, tensor in _frozen_tensors(model).items()}
    yield
    changed = changed_tensors(model, digests)
    saved.restore(resized=False)
    if changed:
        raise FrozenChangedError(changed, "in a forward pass before the first round")
