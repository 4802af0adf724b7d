"""The margins that the attacks work on: the log-odds that a model gives each record's true class."""

import numpy as np
import torch
from torch import Tensor, nn

from ...tasks.base import Samples, Task
from ...tasks.common.batching.steps import counted_batches, scoring_size, settle_collation
from ...tasks.common.scoring.auditable import audited_logits
from .scores import Array


class Records:
    """Some of a node's samples, batched once so that every model meets the same batches.

    A record with a class for each of its tokens or pixels has the mean of their margins. One with none is left out.
    """

    def __init__(self, task: Task, model: nn.Module, samples: Samples, indices: Tensor) -> None:
        self._task, self._model = task, model
        settle_collation(task, model, samples, torch.device("cpu"))
        self._batches = list(counted_batches(task, samples, scoring_size(task, model, samples), indices))
        if any(len(audited_logits(task, model, batch)[1]) != count for batch, count in self._batches):
            singles = counted_batches(task, samples, 1, indices)
            self._batches = [(batch, 1) for batch, _ in singles if len(audited_logits(task, model, batch)[1])]

    def __len__(self) -> int:
        return sum(count for _, count in self._batches)

    def margins(self) -> tuple[Array, float]:
        """Return each record's margin and the accuracy, for the weights that are in the model."""
        margins, hits = [], []
        for batch, count in self._batches:
            logits, classes = audited_logits(self._task, self._model, batch)
            logits, classes = logits.double(), classes[:, None]
            rows = logits.gather(1, classes)[:, 0] - logits.scatter(1, classes, -torch.inf).logsumexp(1)
            margins.append(rows.reshape(count, -1).mean(1).numpy())
            hits.append((logits.argmax(1, keepdim=True) == classes).double().reshape(count, -1).mean(1))
        return np.concatenate(margins), float(torch.cat(hits).mean())
