"""Brings checkpoints of format 1 into today's layout. Their buffers also hold entries that cannot be mixed."""

from typing import Any

from ...methods.common.tensors.weights import Layout, Weights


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
        """Return the private tensors, with those that have left the buffer."""
        stored, left = Weights(self._stored, old).tensors, set(self._stored.names).difference(self._layout.names)
        return private | {name: stored[name].clone() for name in left}
