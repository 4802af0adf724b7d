"""A sample of a node's own data, on which it scores other nodes' models."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...activity import note_step
from ...tasks.batches import Batch, Samples, batch_length, to_device
from ...tasks.steps import outputs_of, run_step, scoring_batches, scoring_size
from ..base import Site
from .weights import Weights


def _stackable(batches: list[Batch]) -> bool:
    """Whether each batch is a list of tensors, and they differ only in their number of rows."""
    if not all(type(batch) is list and all(isinstance(part, Tensor) for part in batch) for batch in batches):
        return False
    return len({tuple((part.shape[1:], part.ndim) for part in batch) for batch in batches}) == 1


@dataclass(frozen=True)
class Probe:
    """It is drawn once a round, so that every model meets the same rows."""

    site: Site
    batches: list[Batch]
    sizes: list[int]

    @classmethod
    def draw(cls, site: Site, samples: Samples, limit: int) -> "Probe":
        indices = torch.randperm(len(samples), generator=site.generator("probe"))[:limit]
        batches = list(scoring_batches(site.task, site.model, samples, indices)) if len(indices) else []
        return cls(site, batches, [batch_length(batch) for batch in batches])

    def __len__(self) -> int:
        return sum(self.sizes)

    def __add__(self, other: "Probe") -> "Probe":
        batches, rows = self.batches + other.batches, len(self) + len(other)
        if rows <= scoring_size(self.site.task, self.site.model) and _stackable(batches):  # one pass for each model
            return Probe(self.site, [[torch.cat(parts) for parts in zip(*batches, strict=True)]], [rows])
        return Probe(self.site, batches, self.sizes + other.sizes)

    def _on_device(self) -> Iterator[Batch]:
        for batch in self.batches:
            note_step()
            yield to_device(batch, self.site.device)

    def loss(self, weights: Weights) -> float:
        """Return the task's mean loss for a model with these weights."""
        model = self.site.model_with(weights)
        losses = (float(run_step(self.site.task, model, batch).loss) for batch in self._on_device())
        return sum(loss * (size / len(self)) for loss, size in zip(losses, self.sizes, strict=True))

    def class_logits(self, weights: Weights) -> Iterator[tuple[Tensor, Tensor] | None]:
        """Yield what the task's `class_logits` makes of each batch."""
        model, task = self.site.model_with(weights), self.site.task
        return (task.class_logits(*outputs_of(task, model, batch)) for batch in self._on_device())

    def logits_by_sample(self, weights: Weights) -> tuple[Tensor, Tensor] | None:
        """Return a row of logits and a class for each sample, or None if the task does not give one to a sample."""
        if not self.site.task.classifies:
            return None
        pairs = []
        for pair, size in zip(self.class_logits(weights), self.sizes, strict=True):
            if pair is None or len(pair[0]) != size:
                return None
            pairs.append(pair)
        if len(pairs) == 1:
            return pairs[0]
        return torch.cat([logits for logits, _ in pairs]), torch.cat([classes for _, classes in pairs])
