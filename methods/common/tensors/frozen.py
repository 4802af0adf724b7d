"""Frozen tensors: the parameters and buffers that get no gradient and that training leaves unchanged.

Every node builds them for itself, so they are never sent or checkpointed, and digests show that they are the same.
Nothing writes to them, so daemons that are forked from one launcher share their memory.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from typing import TypeGuard

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from ....errors import CoveyError, InputError
from ....text import counted

MARK = "_covey_frozen"


class FrozenChangedError(CoveyError):
    """Tensors that were taken to be frozen have changed, and no copy of their first values exists."""

    def __init__(self, names: Collection[str], consequence: str) -> None:
        super().__init__(describe_change(names, consequence))
        self.names, self._consequence = frozenset(names), consequence

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.names, self._consequence)


def _listed(names: Collection[str]) -> str:
    return min(names) + (f" and {counted(len(names) - 1, 'other tensor')}" if len(names) > 1 else "")


def describe_change(names: Collection[str], consequence: str) -> str:
    """Return a message that says which frozen tensors have changed, and how to have them shared."""
    return (
        f"{_listed(names)} seemed frozen at the start and changed later, {consequence}; to send and mix such "
        "tensors, start a new run with --share-frozen REGEX, which matches their names"
    )


def describe_unfreezing(names: Collection[str]) -> str:
    """Return a message that says which frozen parameters were unfrozen to no effect, and how to have them trained."""
    return (
        f"{_listed(names)} got requires_grad=True after the start, but the optimiser holds no parameter that began "
        "frozen; to train and mix such parameters, start a new run with --share-frozen REGEX, which matches their names"
    )


def is_dense(entry: object) -> TypeGuard[Tensor]:
    """Return whether this entry of a `state_dict` is a tensor whose values are plain bytes in memory."""
    if not isinstance(entry, Tensor) or nn.parameter.is_lazy(entry):
        return False
    is_wrapper = type(entry).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return entry.layout == torch.strided and not (entry.is_quantized or entry.is_nested or is_wrapper)


def keeps_statistics(layer: nn.Module) -> bool:
    """Return whether this is a normalisation layer with running statistics, torch's or a user's own."""
    return layer.track_running_stats if isinstance(layer, _NormBase) else "running_mean" in layer._buffers


def _is_known_to_change(layer: nn.Module) -> bool:
    if keeps_statistics(layer) and (isinstance(layer, _NormBase) or layer._parameters):
        weights = list(layer.parameters(recurse=False))
        return not weights or any(weight.requires_grad for weight in weights)
    return vars(layer).get("max_norm") is not None and isinstance(layer, nn.Embedding | nn.EmbeddingBag)


def frozen_candidates(model: nn.Module) -> frozenset[str]:
    """Guess the `state_dict` names of the frozen tensors, without running the model.

    The guess is every parameter and buffer that gets no gradient, except the running statistics of layers that train.
    """
    constant = {
        id(tensor)
        for layer in model.modules()
        if not _is_known_to_change(layer)
        for tensor in chain(layer.parameters(recurse=False), layer.buffers(recurse=False))
        if is_dense(tensor) and not tensor.requires_grad
    }
    return frozenset(name for name, entry in model.state_dict(keep_vars=True).items() if id(entry) in constant)


def with_siblings(model: nn.Module, changed: Collection[str]) -> frozenset[str]:
    """Return the tensors that were seen to change, and the others of their modules, which may change less often.

    Normalisation layers are the exception, as they never change their affine weights themselves.
    """
    layers = dict(model.named_modules(remove_duplicate=False))
    owners = {name.rpartition(".")[0] for name in changed}
    owners = {path for path in owners if not isinstance(layers.get(path), _NormBase)}
    return frozenset(changed) | {name for name in model.state_dict() if name.rpartition(".")[0] in owners}


def mark_frozen(model: nn.Module, names: Iterable[str]) -> None:
    """Note on the model which tensors are frozen, so that `SavedTensors` does not copy them."""
    vars(model)[MARK] = frozenset(names)


def marked_frozen(model: nn.Module) -> frozenset[str]:
    """Return the names that `mark_frozen` noted."""
    return frozenset(vars(model).get(MARK, ()))


def digest(tensor: Tensor) -> str:
    """Return a digest of a dense tensor's dtype, shape and bytes."""
    hashed = xxhash.xxh3_64(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if tensor.numel():
        hashed.update(tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def changed_tensors(
    model: nn.Module, digests: Mapping[str, str], summarise: Callable[[Tensor], str] = digest
) -> frozenset[str]:
    """Return the names whose tensors in the model do not have these digests. Hashing runs at memory speed."""
    state = model.state_dict(keep_vars=True) if digests else {}
    kept = (name for name, old in digests.items() if is_dense(now := state.get(name)) and summarise(now) == old)
    return frozenset(digests).difference(kept)


def frozen_mismatch(file: object, names: Collection[str]) -> InputError:
    """Return the error for a file that leaves out frozen tensors which the model now builds with other values."""
    return InputError(
        f"{file} was written for other frozen weights: the model now builds {_listed(names)} with other values. Put "
        "back the weights, the code and the library versions that the run began with. Frozen weights that are drawn "
        "at random must come from torch's global generator or from a fixed seed"
    )
