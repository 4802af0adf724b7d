"""The batches of one round, in groups of one optimiser step: whole epochs, or a number of steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sized
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ....activity import note_step
from ....seeds import derive_seed
from ....tasks.common.batching.batches import Batch, batch_length
from ....tasks.common.batching.indexed_batches import IndexedBatches
from ....tasks.common.batching.nests import leaves
from ....tasks.common.batching.steps import training_batches
from ..progress import OpenEpoch
from ..random_state import random_state, seed_everything, set_random_state
from ..site import Site

LONGEST_EPOCH = 10_000
"""A random loader counts as infinite after this many batches, or after one for each sample if that is more."""
_END = object()


class RoundBatches(ABC):
    """Yields, for each optimiser step, the batches whose gradients it averages. No group spans two epochs."""

    def __init__(self, site: Site) -> None:
        self._site, self._group_size = site, site.loop.accumulate
        has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in site.model.modules())
        self._skips_single_samples = has_batch_norm and site.batch_size > 1

    @abstractmethod
    def groups(self, state: dict[str, Any] | None = None, checkpointed: bool = False) -> Iterator[list[Batch]]:
        """Return an iterator that has already moved to where `state_dict` was called, or is at the round's start.

        `state_dict` works only while a `checkpointed` one is in use.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def count(self) -> int:
        """Return the number of batches, where each is a step. Raises `TypeError` if that is not known."""

    def may_have_more(self) -> bool:
        """Return False if the last group is known to have been yielded."""
        return True

    def replace_skipped_step(self) -> None:  # noqa: B027
        """Yield one more group, if the round is a number of steps."""

    def _task_batches(self, generator: torch.Generator) -> Iterable[Batch]:
        site = self._site
        return training_batches(site.task, site.data.train, site.batch_size, generator)

    def _is_skipped(self, batch: Batch, index: int) -> bool:
        """Whether the epoch's batch with this index is a single sample, which has no batch statistics.

        An opaque batch may only look like one, as a whole graph does. So it must also be where a sample is left over,
        or have a length of 1 in every tensor.
        """
        if not self._skips_single_samples or batch_length(batch) != 1:
            return False
        is_left_over = divmod(len(self._site.data.train), self._site.batch_size) == (index, 1)
        return is_left_over or {len(leaf) for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim} == {1}

    def _grouped(self, epoch: Iterator[Batch]) -> Iterator[list[Batch]]:
        group = []
        for batch in epoch:
            group.append(batch)
            if len(group) == self._group_size:
                yield group
                group = []
        if group:
            yield group

    def _skip(self, epoch: Iterator[Batch], count: int) -> None:
        """Move past the batches that were used before a restart."""
        if isinstance(epoch, IndexedBatches):
            return epoch.skip(count)
        for index in range(count):
            if self._load(epoch, index) is _END:
                break

    def _load(self, epoch: Iterator[Batch], index: int) -> Batch:
        note_step()
        return next(epoch, _END)


class EpochBatches(RoundBatches):
    """A round of whole epochs."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._generator = site.generator("batches")
        self._epoch = self._used = 0
        self._random_at_start: tuple[Tensor, dict[str, Any]] | None = None
        """What this epoch's order was drawn from. A restarted round comes to its first epoch in the same state."""

    def groups(self, state: dict[str, Any] | None = None, checkpointed: bool = False) -> Iterator[list[Batch]]:
        self._epoch, self._used, self._random_at_start = state["position"] if state else (0, 0, None)
        if self._random_at_start:
            self._generator.set_state(self._random_at_start[0])
            set_random_state(self._random_at_start[1])
        epoch = iter(self._task_batches(self._generator) if self._site.epochs else ())
        self._skip(epoch, self._used)
        return self._groups_from(epoch, checkpointed)

    def _groups_from(self, epoch: Iterator[Batch], checkpointed: bool) -> Iterator[list[Batch]]:
        yield from self._grouped(self._counted(epoch))
        for number in range(self._epoch + 1, self._site.epochs):
            self._epoch, self._used = number, 0
            if checkpointed:
                self._random_at_start = self._generator.get_state(), random_state()
            yield from self._grouped(self._counted(self._task_batches(self._generator)))

    def _counted(self, epoch: Iterable[Batch]) -> Iterator[Batch]:
        for batch in epoch:
            self._used += 1
            if not self._is_skipped(batch, self._used - 1):
                yield batch

    def state_dict(self) -> dict[str, Any]:
        return {"position": (self._epoch, self._used, self._random_at_start)}

    def count(self) -> int:
        epoch = self._task_batches(self._site.generator("batches"))
        if not isinstance(epoch, Sized):
            raise TypeError("the task's batches() has no length; return a list or a DataLoader, or give --steps")
        length = len(epoch)
        if self._skips_single_samples and isinstance(epoch, IndexedBatches):
            epoch.skip(length - 1)
            length -= self._is_skipped(next(epoch), length - 1)
        return self._site.epochs * length


class StepBatches(RoundBatches):
    """A round of a number of steps, which goes on through the epochs from where the last round stopped.

    The task's iterator stays open between rounds, and a restart rebuilds it. The global generators are seeded for each
    batch, so that the rebuilt one is the same whatever it draws from.
    """

    def __init__(self, site: Site, steps: int) -> None:
        super().__init__(site)
        self._progress, self._steps, self._left = site.progress, steps, steps

    def groups(self, state: dict[str, Any] | None = None, checkpointed: bool = False) -> Iterator[list[Batch]]:
        self._left = state["left"] if state else self._steps
        return self._groups()

    def _groups(self) -> Iterator[list[Batch]]:
        while self._left:
            is_empty = self._progress.position[1] == 0  # a whole epoch without a batch, unless one comes
            for group in self._grouped(self._rest_of_epoch()):
                self._left, is_empty = self._left - 1, False
                yield group
                if not self._left:
                    return
            if is_empty:
                return

    def _rest_of_epoch(self) -> Iterator[Batch]:
        progress, epoch = self._progress, self._open_epoch()
        number, used = progress.position
        while not self._has_no_end(epoch) and (batch := self._load(epoch.batches, used)) is not _END:
            used += 1
            progress.position = epoch.position = number, used
            if not self._is_skipped(batch, used - 1):
                yield batch
        progress.position, progress.open_epoch = (number + 1, 0), None

    def _open_epoch(self) -> OpenEpoch:
        site, progress = self._site, self._progress
        epoch, source = progress.open_epoch, (site.task, site.data.train, site.batch_size)
        if epoch and epoch.position == progress.position and all(map(is_, epoch.source, source)):
            return epoch
        generator = torch.Generator().manual_seed(self._seed("order"))
        seed_everything(self._seed("start"))
        progress.open_epoch = OpenEpoch(iter(self._task_batches(generator)), source, progress.position, generator)
        self._skip(progress.open_epoch.batches, progress.position[1])
        return progress.open_epoch

    def _has_no_end(self, epoch: OpenEpoch) -> bool:
        """Endless random batches are cut into epochs, which bounds what a restart has to load again.

        Batches that draw nothing from their generator are never cut, as a new epoch would repeat the first ones.
        """
        if epoch.position[1] != max(LONGEST_EPOCH, len(self._site.data.train)) or isinstance(epoch.batches, Sized):
            return False
        unused = torch.Generator().manual_seed(self._seed("order"))
        return not torch.equal(epoch.generator.get_state(), unused.get_state())

    def _seed(self, purpose: str | int) -> int:
        return derive_seed(self._site.seed, self._site.name, "epoch", self._progress.position[0], purpose)

    def _load(self, epoch: Iterator[Batch], index: int) -> Batch:
        seed_everything(self._seed(index))
        return super()._load(epoch, index)

    def may_have_more(self) -> bool:
        return self._left > 0

    def replace_skipped_step(self) -> None:
        self._left += 1

    def state_dict(self) -> dict[str, Any]:
        return {"left": self._left}

    def count(self) -> int:
        return self._steps


def round_batches(site: Site) -> RoundBatches:
    """Return this round's batches, as `--steps` or else `--epochs` asks."""
    return StepBatches(site, steps) if (steps := site.loop.steps) else EpochBatches(site)
