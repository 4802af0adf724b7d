"""Keeps the outputs and targets of a part's batches, and joins them as the task's collation would."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ....errors import InputError
from ..batching.batches import Batch, Samples, targets_in, to_device
from ..batching.collation import NotOneBatchError
from ..batching.nests import children, leaves
from ..batching.steps import batch_of, counted_batches, outputs_of, runs_plainly, scoring_size
from ..hooks import Hooks, is_overridden, where
from ..randomness import generators_kept
from .gathering import CPU, Path, detached, gather, is_ragged, output_padding
from .padding import Padding, constant_margin, exact_padding, have_same_rows, other_sizes

TRIED_SAMPLES = 16


class RaggedTargetsError(InputError):
    """The targets of a part's batches differ in size, and the task shows no way to pad them."""


class Kept:
    """The outputs, the targets and the length of each batch so far, on the CPU. The batches are in order."""

    def __init__(self, task: Hooks, model: nn.Module, samples: Samples, device: torch.device) -> None:
        self._task, self._model, self._samples, self._device = task, model, samples, device
        self.batches: list[tuple[Any, Any, int]] = []

    def add(self, outputs: Any, targets: Any, count: int) -> None:
        self.batches.append((detached(outputs), detached(targets), count))

    def is_stack(self) -> bool:
        """Return whether joining the batches needs no padding, and gives what one large batch would."""
        outputs, targets, counts = zip(*self.batches, strict=True)
        if isinstance(outputs[0], Tensor) and isinstance(targets[0], Tensor):
            return len(counts) == 1 or not (is_ragged(outputs, counts) or is_ragged(targets, counts))
        shapes = {tuple(_row_shapes(nests, count)) for *nests, count in self.batches}
        return len(shapes) == 1 and None not in shapes.pop()

    def targets_of(self, batch: Batch) -> Any:
        """Return a batch's targets on the CPU. The model runs only if the task has its own `run_batch`."""
        if runs_plainly(self._task):
            return targets_in(batch)
        return detached(outputs_of(self._task, self._model, to_device(batch, self._device))[1])

    def _collated(self, indices: Tensor, path: Path) -> Tensor:
        """Return one tensor of the targets when the task makes a single batch of these samples."""
        nest = self.targets_of(batch_of(self._task, self._samples, indices))
        for key in path:
            nest = (children(nest) or {})[key]
        return torch.as_tensor(nest)

    def _shown_padding(self, groups: Sequence[Tensor], tensors: list[Tensor], path: Path, dim: int) -> Padding | None:
        """Return the padding that shows when the samples of the narrowest group and the widest are in one batch."""
        sizes = [other_sizes(tensor, dim) for tensor in tensors]
        order = sorted(range(len(sizes)), key=lambda index: (sizes[index].numel(), sizes[index]))
        chosen, pieces = (groups[order[0]], groups[order[-1]]), (tensors[order[0]], tensors[order[-1]])
        indices = torch.cat(chosen)
        try:
            joined = self._collated(indices, path)
        except NotOneBatchError:  # the task limits the size of a batch
            if len(indices) == 2:
                return None
            singles = indices.split(1)
            return self._shown_padding(singles, [self._collated(single, path) for single in singles], path, dim)
        if padding := exact_padding(joined, pieces, dim):
            return padding
        # Targets that are drawn afresh, as for a masked language model, cannot be compared.
        again = (self._collated(group, path) for group in chosen)
        is_random = not all(have_same_rows(new, old, dim) for new, old in zip(again, pieces, strict=True))
        return constant_margin(joined, pieces, dim) if is_random else None

    def _target_padding(self, path: Path, tensors: list[Tensor], dim: int) -> Padding:
        counts, padding = [count for *_, count in self.batches], None
        with suppress(Exception), generators_kept():  # the task may be unable to batch samples of different sizes
            padding = self._shown_padding(torch.arange(sum(counts)).split(counts), tensors, path, dim)
        if padding is None:
            raise self._refusal(path)
        return padding

    def _refusal(self, path: Path = ()) -> RaggedTargetsError:
        name = "targets" + "".join(f"[{key!r}]" for key in path)
        needs = where(self._task.metrics) if is_overridden(self._task.metrics) else "the task's outputs()"
        return RaggedTargetsError(
            f"{needs} needs a whole part at once, but the size of {name} differs between batches, and the task does "
            "not pad it with one value at one end; give the task running_metrics(self), which is updated batch by batch"
        )

    def joined(self) -> tuple[Any, Any]:
        """Return the whole part's outputs and targets. Raises a RaggedTargetsError rather than invent a target."""
        outputs, targets, counts = zip(*self.batches, strict=True)
        at_start: set[bool] = set()

        def of_targets(path: Path, tensors: list[Tensor], dim: int) -> Padding:
            padding = self._target_padding(path, tensors, dim)
            at_start.add(padding.at_start)
            return padding

        all_targets = gather(targets, counts, of_targets)
        if len(at_start) > 1:  # the outputs could line up with either
            raise self._refusal()
        all_outputs = gather(outputs, counts, lambda *leaf: output_padding(*leaf)._replace(at_start=any(at_start)))
        self.batches.clear()
        return all_outputs, all_targets


def _row_shapes(nest: Any, count: int) -> Iterator[tuple[int, ...] | None]:
    """Yield the shape of one sample in each tensor of a batch, and None for a leaf without a row for each sample."""
    for leaf in leaves(nest):
        if isinstance(leaf, Tensor) and (leaf.shape[:1] == (count,) or (leaf.ndim == 0 and count > 1)):
            yield leaf.shape[1:]  # a lone number, such as an auxiliary loss, is averaged
        elif leaf is not None:
            yield None


def check_joinable(task: Hooks, model: nn.Module, samples: Samples) -> None:
    """Raise a RaggedTargetsError if the first samples show that `metrics` could not be given the whole part."""
    if not 1 < scoring_size(task, model, samples) < len(samples):
        return
    kept = Kept(task, model, samples, CPU)
    for batch, count in counted_batches(task, samples, 2, torch.arange(min(TRIED_SAMPLES, len(samples) // 2 * 2))):
        kept.add(None, kept.targets_of(batch), count)
    if any(count > 1 for *_, count in kept.batches):
        kept.joined()
