"""The part of a model's `state_dict` that stays on one node."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .frozen import FrozenChangedError, changed_tensors, describe_change, describe_unfreezing, digest, is_dense
from .weights import Layout, Weights, widen


def load_entries(model: nn.Module, entries: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Load some entries of a `state_dict`. Returns the names that only the model has, and those that it lacks."""
    own, state = model.state_dict(), OrderedDict(entries)
    vars(state).update(vars(own) if isinstance(own, OrderedDict) else {})  # the versions, which quantised layers read
    missing, spare = model.load_state_dict(state, strict=False)
    return missing, [name for name in spare if name not in own]


def on_cpu(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a `state_dict` with their tensors on the CPU."""
    return {name: entry.cpu() if isinstance(entry, Tensor) else entry for name, entry in entries.items()}


def checksum(tensor: Tensor) -> str:
    """Return a text that changes with the tensor. A GPU sums the bits, as a digest would copy them all."""
    if tensor.is_cpu or not tensor.numel():
        return digest(tensor)
    word = torch.uint8 if tensor.nbytes % 4 or tensor.data_ptr() % 4 else torch.int32
    return str(tensor.detach().contiguous().view(-1).view(word).sum(dtype=word).item())


class PrivateState:
    """The entries that are neither shared nor frozen: local tensors, extra state, and sparse or quantised tensors.

    A frozen tensor that turns out to change joins them, so that checkpoints hold it from then on. Under differential
    privacy that is an error, as a record may have moved the tensor without any noise.
    """

    def __init__(self, model: nn.Module, layout: Layout, is_differentially_private: bool = False) -> None:
        self._model, self._is_differentially_private = model, is_differentially_private
        state, shared = model.state_dict(), set(layout.names)
        self._names = [name for name in state if name not in shared and name not in layout.frozen]
        digests = layout.frozen_digests
        self._checksums = {name: digests[name] if state[name].is_cpu else checksum(state[name]) for name in digests}
        self._still_frozen = {name: value for name, value in model.named_parameters() if name in digests}
        """The frozen parameters, until there has been a warning that some were unfrozen."""
        self.changed: set[str] = set()
        """The frozen tensors that have changed."""
        self.warn: Callable[[str], object] = lambda message: None

    def _unfreeze(self, names: list[str]) -> None:
        self._names += names
        self.changed.update(names)
        for name in names:
            del self._checksums[name]

    def check_frozen(self) -> None:
        """Treat frozen tensors that have changed as private. Raises `FrozenChangedError` if that would be unsafe."""
        if names := sorted(changed_tensors(self._model, self._checksums, checksum)):
            self._keep_changed(names)
        unfrozen = {name for name, value in self._still_frozen.items() if value.requires_grad} - self.changed
        if unfrozen:
            self._still_frozen = {}
            self.warn(describe_unfreezing(unfrozen))

    def _keep_changed(self, names: list[str]) -> None:
        if self._is_differentially_private:
            raise FrozenChangedError(names, "which could reveal a record despite the noise")
        state = self._model.state_dict()
        if broken := [name for name in names if is_dense(now := state.get(name)) and widen(now).isnan().any()]:
            raise FrozenChangedError(broken, "to NaN, which cannot be undone")
        self._unfreeze(names)
        self.warn(describe_change(names, "so each node keeps its own values"))

    def entries(self) -> dict[str, Any]:
        """Return the live entries, which later training may change."""
        state = self._model.state_dict() if self._names else {}
        return {name: state[name] for name in self._names if name in state}

    def load(self, entries: Mapping[str, Any]) -> None:
        """Put back what `entries` returned, here or in an earlier process."""
        self._unfreeze([name for name in entries if name in self._checksums])
        live = self._model.state_dict(keep_vars=True) if self.changed else {}
        for name in self.changed.intersection(entries):
            if live[name].shape != entries[name].shape:  # a cache that has grown
                live[name].data = live[name].new_empty(entries[name].shape)
        load_entries(self._model, entries)

    def whole(self, weights: Weights) -> dict[str, Any]:
        """Return the model's whole `state_dict` on the CPU, with these weights as its shared tensors."""
        layout = weights.layout
        frozen = {name: layout.frozen[name] for name in self._checksums}
        return on_cpu(self._model.state_dict() | frozen | {name: weights.tensors[name] for name in layout.names})
