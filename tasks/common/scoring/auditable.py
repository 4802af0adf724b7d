"""What the privacy audit needs of a task, so that a run can be refused before it starts."""

import torch
from torch import Tensor, nn

from ....settings import SettingError
from ..batching.batches import Batch, Samples
from ..batching.steps import class_logits_of, first_batches, outputs_of
from ..hooks import Hooks


@torch.no_grad()
def audited_logits(task: Hooks, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return a batch's class logits and true classes. Raises a SettingError if the task gives none."""
    if (pair := class_logits_of(task, *outputs_of(task, model, batch))) is None:
        raise SettingError(
            "audit",
            f"the audit needs logits and one true class for each prediction, and {type(task).__name__} gives none, as "
            "with multi-label or soft targets; if the outputs hold them, return them from the task's class_logits",
        )
    return pair


def check_auditable(task: Hooks, model: nn.Module, samples: Samples) -> None:
    """Raise a SettingError unless the task gives class logits. The model is run on two of the samples, on the CPU."""
    for batch in first_batches(task, model, samples):
        audited_logits(task, model, batch)
