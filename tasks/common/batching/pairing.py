"""Which target the logits of a token predict: the one at the same position, or the next.

A causal language model is given its inputs as labels, and its loss shifts them. The loss shows which is the case, and
the answer is kept for each task.
"""

import math
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..hooks import Hooks, is_overridden
from ..randomness import generators_kept
from .batches import Batch
from .logits import class_rows, classes_last, logits_in
from .nests import leaves, map_tensors

CHOICE = "_covey_pairing"
"""The attribute of a task that holds the decision, so that a copy of the task shares it."""
CERTAIN = 10.0
"""The logit of a prediction that is sure of its class."""


class Pairing(Enum):
    SAME = auto()
    NEXT = auto()
    UNKNOWN = auto()


class _Choice(NamedTuple):
    pairing: Pairing
    is_final: bool


UNDECIDED = _Choice(Pairing.SAME, is_final=False)
CANDIDATES = Pairing.SAME, Pairing.NEXT


def _choice(task: Hooks) -> _Choice:
    choice: _Choice = vars(task).get(CHOICE, UNDECIDED)
    return choice


def _token_logits(outputs: Any, targets: Any) -> Tensor | None:
    """Return a view `[samples, tokens, classes]` of the logits, or None unless the targets are `[samples, tokens]`."""
    if not isinstance(targets, Tensor) or targets.ndim != 2 or targets.is_floating_point():
        return None
    logits = logits_in(outputs)
    if logits is None or logits.ndim != 3 or logits.numel() == targets.numel():
        return None
    return classes_last(logits, targets)


def _aligned(logits: Tensor, targets: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
    return (logits[:, :-1], targets[:, 1:]) if pairing is Pairing.NEXT else (logits, targets)


def _rows(logits: Tensor, targets: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor] | None:
    logits, targets = _aligned(logits, targets, pairing)
    return class_rows(logits.flatten(0, 1), targets.flatten())


def _loss_if_right(task: Hooks, outputs: Any, targets: Tensor, pairing: Pairing) -> float:
    """Return the task's loss for logits that predict every target under this pairing."""
    logits = logits_in(outputs)
    assert logits is not None
    ideal = torch.zeros_like(logits)
    by_token = _token_logits(ideal, targets)
    assert by_token is not None
    by_token, classes = _aligned(by_token, targets, pairing)
    by_token.scatter_(2, classes.long().clamp(0, by_token.shape[2] - 1)[..., None], CERTAIN)
    return float(task.loss(map_tensors(outputs, lambda tensor: ideal if tensor is logits else tensor), targets))


def _rewarded(task: Hooks, outputs: Any, targets: Tensor) -> list[Pairing]:
    """Return the pairing that the task's loss clearly prefers, if any. This also serves a smoothed or weighted loss."""
    with suppress(Exception), generators_kept():  # the task may have no loss, or one that `run_batch` calls otherwise
        same, shifted = (_loss_if_right(task, outputs, targets, pairing) for pairing in CANDIDATES)
        if 0 <= 2 * min(same, shifted) < max(same, shifted):
            return [Pairing.SAME if same < shifted else Pairing.NEXT]
    return []


def _reproduces(loss: Tensor, rows: tuple[Tensor, Tensor] | None) -> bool:
    """Whether the loss is the cross-entropy of these rows. Without any rows, nothing speaks against it."""
    if rows is None or not len(rows[1]):
        return True
    total = float(nn.functional.cross_entropy(rows[0].float(), rows[1], reduction="sum"))
    tolerance = max(1e-5, torch.finfo(loss.dtype).eps)
    return any(math.isclose(float(loss), value, rel_tol=tolerance) for value in (total / len(rows[1]), total))


def _repeats_inputs(batch: Batch, targets: Tensor) -> bool:
    """Whether the targets that are not ignored are the inputs: the batch has them twice, or nothing else but masks."""
    counted, copies, others = targets >= 0, 0, 0
    for leaf in (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)):
        if leaf.shape == targets.shape and leaf.to(targets.device)[counted].equal(targets[counted]):
            copies += 1
        elif leaf.ndim > 1 and (leaf.is_floating_point() or bool((leaf > 1).any())):
            others += 1
    return bool(counted.any()) and copies > min(1, others)


@torch.no_grad()
def _choose(task: Hooks, batch: Batch, loss: Tensor | None, outputs: Any, targets: Any) -> _Choice:
    if (logits := _token_logits(outputs, targets)) is None:
        return _Choice(Pairing.SAME, is_final=True)
    fitting = [] if is_overridden(task.run_batch) else _rewarded(task, outputs, targets)
    if not fitting and loss is None:
        with suppress(Exception), generators_kept():  # the targets may be placeholders
            loss = task.loss(outputs, targets)
    if not fitting and isinstance(loss, Tensor) and loss.numel() == 1:
        fitting = [pairing for pairing in CANDIDATES if _reproduces(loss, _rows(logits, targets, pairing))]
    if len(fitting) == 1:
        return _Choice(fitting[0], is_final=True)
    if not _repeats_inputs(batch, targets):
        return _Choice(Pairing.SAME, is_final=not fitting)
    # Both fit while the logits are uniform, as under a head that starts at zero. A later batch then decides.
    return _Choice(Pairing.NEXT, is_final=False) if fitting else _Choice(Pairing.UNKNOWN, is_final=True)


def settle_pairing(task: Hooks, batch: Batch, loss: Tensor | None, outputs: Any, targets: Any) -> None:
    """Decide the task's pairing from one step, unless it is known. `loss` is None if it has not been computed."""
    if not _choice(task).is_final:
        vars(task)[CHOICE] = _choose(task, batch, loss, outputs, targets)


def predicted_targets(task: Hooks, targets: Any) -> Any:
    """Return the targets that the task's loss counts: all, or all but the first of each sequence."""
    return targets[:, 1:] if _choice(task).pairing is Pairing.NEXT and getattr(targets, "ndim", 0) == 2 else targets


def paired_rows(task: Hooks, outputs: Any, targets: Any) -> tuple[Tensor, Tensor] | None:
    """Return `class_rows` as the task's loss pairs them, or None if that is not known."""
    pairing = _choice(task).pairing
    if pairing is Pairing.SAME or (logits := _token_logits(outputs, targets)) is None:
        return class_rows(outputs, targets)
    return _rows(logits, targets, pairing) if pairing is Pairing.NEXT else None
