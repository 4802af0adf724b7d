"""How chosen samples become a batch for scoring, judging and the audit. It is decided once for each task.

A task's `collate`, or the collate function of its DataLoader, makes the batch, unless the task has its own `batches`
and that function augments. Otherwise the samples are stacked, and a hand-written `batches`, which may augment or
resample, is used only if the stack is not a pair of tensors that the model and the loss accept.
"""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from ....errors import InputError
from ..hooks import Hooks, describe, is_overridden, where, wrong_return
from ..randomness import generator_states, generators_kept
from .batches import Batch, Samples, StackingError, batch_length, load_samples, take, targets_in
from .indexed_batches import IndexedBatches
from .nests import leaves

INDEXABLE = "give a Dataset with __len__ and __getitem__, or list(samples) if they fit in memory"
TRIED_SAMPLES = 8
TRIED_CALLS = 32
"""Enough to catch a collate function that has a generator of its own, and augments only some of its batches."""
CHOICE = "_covey_collation"
"""The attribute of a task that holds the decision, so that a copy of the task shares it."""


Collate = Callable[[list[Any]], Batch]


class NotOneBatchError(InputError):
    """A task's `batches` does not make one batch of exactly the samples that it was given."""


@dataclass(frozen=True)
class Collation:
    """How a task's samples are made into a batch."""

    make: Callable[[Samples, Tensor], Batch]
    stacks: bool = False
    """Whether samples are simply stacked, so that row i of the batch is sample i."""
    is_final: bool = True
    """False while the model has yet to show that it accepts stacked samples."""
    is_single: bool = False
    """Whether the task's DataLoader takes one sample at a time, whatever the batch size."""


def require_indexable(task: Hooks, samples: Samples) -> None:
    """Raise an InputError unless the samples have a length and can be read by index."""
    if isinstance(samples, DataLoader):
        advice = (
            "give its `.dataset`, and return the DataLoader from the task's batches(self, samples, size, generator)"
        )
    elif isinstance(samples, Mapping) and 0 not in samples:
        advice = "give a list with a dict for each sample, or torch's StackDataset(**columns)"
    elif isinstance(samples, IterableDataset) or not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
        advice = INDEXABLE
    else:
        return
    raise InputError(
        f"{where(task.data)}, or the task's read, gives {describe(samples)} as samples, "
        f"but they must be readable by index; {advice}"
    )


def collate_with(collate: Collate, samples: Samples, indices: Tensor) -> Batch:
    """Return the batch that a user's collate function makes of these samples."""
    batch = collate(load_samples(samples, indices))
    if batch is None or isinstance(batch, Iterator | int | float | str):
        raise wrong_return(collate, batch, "one batch, such as (inputs, targets) or a dict of tensors")
    return batch


def batches_at(task: Hooks, samples: Samples, pieces: Sequence[Tensor]) -> IndexedBatches:
    """Return the batches that the task's `collate` makes of the samples, one for each tensor of indices."""
    make = partial(collate_with, task.collate) if is_overridden(task.collate) else take
    return IndexedBatches(partial(make, samples), pieces)


def training_batches(task: Hooks, samples: Samples, size: int, generator: torch.Generator) -> Iterable[Batch]:
    """Return one epoch of the task's `batches`. Raises an InputError if that gives no iterable of batches."""
    batches: Any = task.batches(samples, size, generator)
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not is_iterable or isinstance(batches, Mapping | Tensor | str):
        raise wrong_return(task.batches, batches, "an iterable of batches, such as a DataLoader, or yield them")
    return batches  # type: ignore[no-any-return]


class _InReadingOrder(Sequence[Any]):
    """Samples that come out in their own order, however the reader shuffles its indices."""

    def __init__(self, rows: list[Any]) -> None:
        self._rows = rows
        self.places: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self._rows[self.places.setdefault(range(len(self))[operator.index(index)], len(self.places))]


class _NoShuffling(TorchFunctionMode):
    """Makes `torch.randperm` give the numbers in order."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        return result.sort().values if function is torch.randperm else result


def _through_batches(task: Hooks, samples: Samples, indices: Tensor) -> Batch:
    """Return the one batch that the task's `batches` makes when it is given only these samples."""
    count, is_tensors = len(indices), isinstance(samples, TensorDataset)
    few = TensorDataset(*take(samples, indices)) if is_tensors else _InReadingOrder(load_samples(samples, indices))
    advice = "give the task a method collate(self, samples) that makes one batch of a list of samples"
    with generators_kept(), _NoShuffling():
        try:
            batches = training_batches(task, few, count, torch.Generator().manual_seed(0))
            if _collates_lists(batches) and len(batches.dataset) == count:  # type: ignore[attr-defined]
                return collate_with(batches.collate_fn, batches.dataset, torch.arange(count))  # type: ignore[attr-defined]
            made = list(islice(batches, 2))
        except AttributeError as error:
            if error.obj is not few:
                raise
            raise InputError(
                f"{where(task.batches)} needs `samples.{error.name}`, so it cannot batch a few samples for scoring; "
                + advice
            ) from error
    skipped_some = isinstance(few, _InReadingOrder) and 0 < len(few.places) < count
    if not made or skipped_some or (len(made) > 1 and batch_length(made[0]) < count):
        raise NotOneBatchError(f"{where(task.batches)} does not make one batch of {count} given samples; {advice}")
    return made[0]


def _collates_lists(batches: object) -> bool:
    is_loader = isinstance(batches, DataLoader) and batches.batch_sampler is not None
    return is_loader and not isinstance(batches.dataset, IterableDataset)  # type: ignore[attr-defined]


def _own_loader(task: Hooks, samples: Samples, generator: torch.Generator) -> DataLoader[Any] | None:
    """Return the DataLoader of these samples that the task's `batches` returns, if it does."""
    with suppress(Exception):  # it may need what only the training part has
        loader: Any = copy.copy(task).batches(samples, task.setup.batch_size, generator)  # it may count its calls
        if _collates_lists(loader) and loader.dataset is samples:
            return loader  # type: ignore[no-any-return]
    return None


def _stack_if_possible(otherwise: Callable[[Samples, Tensor], Batch], samples: Samples, indices: Tensor) -> Batch:
    try:
        return take(samples, indices)
    except StackingError:  # the samples that were tried had one size by chance
        return otherwise(samples, indices)


def _stacks_to_pair(samples: Samples, indices: Tensor) -> bool:
    try:
        batch = take(samples, indices)
    except StackingError:
        return False
    return isinstance(batch, list | tuple) and len(batch) > 1 and all(isinstance(part, Tensor) for part in batch[:2])


def _augments(collate: Collate, samples: Samples, indices: Tensor, generator: torch.Generator) -> bool:
    """Whether a collate function draws random numbers, or makes more targets than the samples have, as mixup does."""
    rows, stacked_targets = load_samples(samples, indices), take(samples, indices)[1]
    states, own_state = generator_states(), generator.get_state()
    try:
        first = collate(list(rows))
    except TypeError:  # a helper named `collate` that also takes a generator, say
        return True
    if isinstance(targets := targets_in(first), Tensor) and targets.numel() > stacked_targets.numel():
        return True
    for _ in range(TRIED_CALLS):
        if generator_states() != states or not generator.get_state().equal(own_state):
            return True
        for old, new in zip(leaves(first), leaves(collate(list(rows))), strict=False):
            if isinstance(old, Tensor) and not old.nan_to_num().equal(new.nan_to_num()):
                return True
    return False


def _choose(task: Hooks, samples: Samples, accepts: Callable[[Batch], bool] | None) -> Collation:
    if not is_overridden(task.batches):
        has_collate = is_overridden(task.collate)
        return Collation(partial(collate_with, task.collate)) if has_collate else Collation(take, stacks=True)
    generator = torch.Generator().manual_seed(0)
    loader = None if is_overridden(task.collate) else _own_loader(task, samples, generator)
    collate = task.collate if is_overridden(task.collate) else None if loader is None else loader.collate_fn
    is_single = loader is not None and loader.batch_size == 1 and not isinstance(samples, TensorDataset)
    own = partial(collate_with, collate) if collate else partial(_through_batches, task)
    tried = torch.linspace(0, len(samples) - 1, min(TRIED_SAMPLES, len(samples))).long()
    may_stack = not is_overridden(task.run_batch) and _stacks_to_pair(samples, tried)
    if may_stack and collate and collate is not default_collate:
        may_stack = _augments(collate, samples, tried, generator)
    first = tried[: 1 if is_single else min(2, task.setup.batch_size)]
    if may_stack and (accepts is None or accepts(take(samples, first))):
        make = partial(_stack_if_possible, own)
        return Collation(make, stacks=True, is_final=accepts is not None, is_single=is_single)
    return Collation(own, is_single=is_single)


def collation_of(task: Hooks, samples: Samples, accepts: Callable[[Batch], bool] | None = None) -> Collation:
    """Return the task's collation, and decide it on the first call. `accepts` tries the model on a batch."""
    chosen: Collation | None = vars(task).get(CHOICE)
    if chosen is None or (accepts is not None and not chosen.is_final):
        require_indexable(task, samples)
        with generators_kept():
            chosen = vars(task)[CHOICE] = _choose(task, samples, accepts)
    return chosen
