"""Brings checkpoints of format 1, whose buffers hold frozen tensors too, into today's layout."""

from typing import Any

from torch import Tensor

from ...methods.common.tensors.weights import Layout, Weights, widen

ROUNDING = 0.01
"""How far mixing and compression may have moved a frozen tensor, as a fraction of its largest value."""


def _differs_by_rounding(stored: Tensor, built: Tensor) -> bool:
    if stored.shape != built.shape or not (built.is_floating_point() or built.is_complex()) or not built.numel():
        return stored.equal(built)
    stored, built = widen(stored), widen(built)
    return stored.allclose(built, rtol=0, atol=ROUNDING * float(built.abs().nan_to_num(posinf=0).max()))


class LayoutMigration:
    """Copies tensors by name from the stored layout. A buffer that is in several roles stays one buffer."""

    def __init__(self, stored: Layout, layout: Layout) -> None:
        self._stored, self._layout = stored, layout
        self._converted: dict[int, memoryview] = {}

    def buffer(self, old: memoryview) -> memoryview:
        """Return the buffer in today's layout."""
        if self._stored is self._layout:
            return old
        if id(old) not in self._converted:
            source, target = Weights(self._stored, old), self._layout.empty()
            for name, tensor in target.tensors.items():
                tensor.copy_(source.tensors[name])
            self._converted[id(old)] = target.buffer
        return self._converted[id(old)]

    def weights(self, old: memoryview) -> Weights:
        """Return the buffer as weights in today's layout."""
        return Weights(self._layout, self.buffer(old))

    def private_tensors(self, old: memoryview, private: dict[str, Any]) -> dict[str, Any]:
        """Return the private tensors without the frozen ones, and with those that have left the buffer.

        A frozen tensor whose stored values are not those that the model builds stays, as the node's own.
        """
        stored, frozen = Weights(self._stored, old).tensors, self._layout.frozen
        left = {name: stored[name] for name in set(self._stored.names).difference(self._layout.names)}
        return {
            name: tensor.clone()
            for name, tensor in (private | left).items()
            if name not in frozen or not _differs_by_rounding(tensor.cpu(), frozen[name])
        }
