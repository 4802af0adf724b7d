"""An epoch of batches whose samples are chosen in advance, so that it has a length and can be entered anywhere."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from .batches import Batch


class IndexedBatches(Iterator[Batch]):
    """Yields `load(indices)` for each tensor of sample indices."""

    def __init__(self, load: Callable[[Tensor], Batch], indices: Sequence[Tensor]) -> None:
        self._load, self._indices, self._done = load, indices, 0

    def __len__(self) -> int:
        return len(self._indices)

    def __next__(self) -> Batch:
        if self._done >= len(self._indices):
            raise StopIteration
        self._done += 1
        return self._load(self._indices[self._done - 1])

    def skip(self, count: int) -> None:
        """Pass over this many batches without loading them."""
        self._done += count
