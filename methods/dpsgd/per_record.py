"""The sum of records' clipped gradients.

A record's gradient is that of the task's loss on a batch which holds this record alone. Opacus finds all of a batch's
in one pass, which is much faster but not always the same: a loss may divide by the batch's tokens or class weights,
padding may change the outputs, and a parameter may be used outside its layer. So each round begins by comparing the
two ways, and a node on which they have ever differed takes its records one at a time.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from ...tasks.base import Batch
from ...tasks.common.randomness import generators_kept
from ..base import Site
from ..common.layers import tensors_in
from ..common.random_state import random_state
from ..common.records import draw_indices, first_records, training_batch
from ..common.tensors.side_effects import SavedTensors, only_reads_parameters
from ..common.tensors.weights import widen
from ..common.training.stepping import autocast

FIRST_TRIAL_RECORDS = 64
LATER_TRIAL_RECORDS = 4
ONE_BY_ONE = "dpsgd takes records one by one"
"""The key in `Site.memory` of what the comparisons have found."""

Loss = Callable[[Batch], Tensor]
Gradients = list[Tensor]
"""For each trained parameter, one gradient for each record along the first axis."""


def accepts_one_record(site: Site, step: Callable[[Batch], object]) -> bool:
    """Return whether the step runs on a batch of one, which a model's bare `squeeze()` prevents."""
    try:
        with warnings.catch_warnings(action="ignore"):
            step(first_records(site, 1))
    except (RuntimeError, ValueError, IndexError):
        return False
    return True


def _opacus_supports(model: nn.Module) -> bool:
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator

    return not ModuleValidator.validate(model.train()) and not GradSampleModule.validate(model)


@contextmanager
def _opacus_hooks(model: nn.Module) -> Iterator[None]:
    from opacus import GradSampleModule

    for layer in model.modules():
        if getattr(layer, "inplace", False):  # Opacus's hooks need each layer's output untouched
            layer.inplace = False  # type: ignore[assignment]
    hooked = GradSampleModule(model)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")
            yield
    finally:
        hooked.to_standard_module()
        _forget_unfinished_calls(model)


def _forget_unfinished_calls(model: nn.Module) -> None:
    """Opacus keeps the inputs of a call that led to no gradient, and would wait for that gradient for ever."""
    for layer in model.modules():
        if hasattr(layer, "activations") and any(p.requires_grad for p in layer.parameters(recurse=False)):
            vars(layer).pop("activations", None)
            vars(layer).pop("max_batch_len", None)
    for parameter in model.parameters():
        vars(parameter).pop("_current_grad_sample", None)


def _norms(gradients: Gradients) -> Tensor:
    norms: Tensor = vector_norm(
        torch.stack([vector_norm(each.reshape(len(each), -1), dim=1) for each in gradients]), dim=0
    )
    return norms


class RecordGradients:
    """Serves one round. What a forward pass writes to the model is undone."""

    def __init__(self, site: Site, loss: Loss, clip: float) -> None:
        self.parameters = [parameter for parameter in site.model.parameters() if parameter.requires_grad]
        self._site, self._loss, self._clip = site, loss, clip
        self._precision: AbstractContextManager[object] = nullcontext()  # the comparison needs full precision
        self._may_write = not only_reads_parameters(site.model)
        self._saved: SavedTensors | None = None
        self._save()
        self._copies = 1 if accepts_one_record(site, self._alone) else 2
        self.clear()
        self._undo_writes()
        self._one_by_one = site.memory[ONE_BY_ONE] = site.memory.get(ONE_BY_ONE) or not self._opacus_is_right()
        self._precision = autocast(site)
        site.model.train()

    @contextmanager
    def training(self) -> Iterator[None]:
        """Enter this around the calls of `clipped_sum`."""
        if self._one_by_one:
            yield
            return
        with _opacus_hooks(self._site.model):
            yield

    def clipped_sum(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        """Return, by parameter, the sum of the clipped gradients of the records with these indices.

        Each piece of indices makes one batch. A gradient that is not finite adds nothing.
        """
        self._save()
        sums = [
            each.new_zeros(each.shape, dtype=torch.promote_types(each.dtype, torch.float32)) for each in self.parameters
        ]
        for indices in filter(len, pieces):
            together = None if self._one_by_one else self._together(indices)
            if together is None or not self._add_clipped(sums, together):
                for index in indices.split(1):
                    self._add_clipped(sums, self._alone(self._batch_of_one(index)))
        return sums

    def _add_clipped(self, sums: list[Tensor], gradients: Gradients) -> bool:
        """Add the gradients and return True, unless any is not finite."""
        norms = _norms(gradients)
        if not math.isfinite(norms.max()):
            return False
        factors = (self._clip / (norms + 1e-6)).clamp(max=1)
        for total, each in zip(sums, gradients, strict=True):
            total.view(-1).addmv_(each.reshape(len(each), -1).T, factors.to(each))
        return True

    def _save(self) -> None:
        self._saved = SavedTensors(self._site.model) if self._may_write else None

    def _undo_writes(self) -> bool:
        """Return whether there were any."""
        return bool(self._saved and self._saved.restore())

    def _batch_of_one(self, index: Tensor) -> Batch:
        return training_batch(self._site, index.repeat(self._copies))

    def _backpropagate(self, batch: Batch) -> None:
        with self._precision:
            loss = self._loss(batch)
        if loss.requires_grad:
            loss.backward()

    def _alone(self, batch: Batch) -> Gradients:
        """Return the gradient of one record's batch, from autograd."""
        self._backpropagate(batch)
        found = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in self.parameters]
        self.clear()
        self._undo_writes()
        return [widen(gradient)[None] for gradient in found]

    def _together(self, indices: Tensor) -> Gradients | None:
        """Return these records' gradients from one pass with Opacus's hooks, or None if they cannot be relied on."""
        if len(indices) < self._copies:
            return None
        self._backpropagate(training_batch(self._site, indices))
        found = [
            each.new_zeros(len(indices), *each.shape) if each.grad is None else vars(each).get("grad_sample")
            for each in self.parameters
        ]
        self.clear()
        gradients = [widen(each) for each in found if isinstance(each, Tensor) and len(each) == len(indices)]
        # Through what the pass wrote, one record may have changed the others' gradients.
        return None if self._undo_writes() or len(gradients) < len(found) else gradients

    def clear(self) -> None:
        """Drop the gradients that the parameters hold."""
        for parameter in self.parameters:
            parameter.grad = None
            if "grad_sample" in vars(parameter):
                vars(parameter)["grad_sample"] = None

    def _opacus_is_right(self) -> bool:
        """Return whether Opacus gives some records the gradients that they have alone."""
        site = self._site
        if not _opacus_supports(site.model):
            return False
        if self._is_random():
            site.model.eval()  # which stops dropout
            for layer in site.model.modules():  # Opacus ignores a layer that is not in training mode
                layer.training = any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
        is_first = ONE_BY_ONE not in site.memory
        trial = draw_indices(site, FIRST_TRIAL_RECORDS if is_first else LATER_TRIAL_RECORDS, site.generator("trial"))
        # Batches of two sizes tell the axis of records from one of the same length, such as time.
        pieces = *trial[:3].split(3), *trial[3:].split(max(2, site.batch_size))
        if not all(self._agree_on(indices) for indices in pieces if len(indices) > 1):
            return False
        return not is_first or len(trial) == len(site.data.train) or self._agree_on(self._most_suspect_batch())

    @torch.no_grad()
    def _most_suspect_batch(self) -> Tensor:
        """Return the batch, of a whole epoch's, whose loss is furthest from the mean of its two halves' losses.

        This finds the rare record that a sample would miss, such as one of a class with a large weight.
        """
        site = self._site

        def summed_loss(indices: Tensor) -> Tensor:
            loss = self._loss(training_batch(site, indices))
            self._undo_writes()
            return len(indices) * loss.double()

        def gap(indices: Tensor) -> float:
            with generators_kept():
                whole = summed_loss(indices)
            return float((whole - sum(map(summed_loss, indices.tensor_split(2)))).abs().nan_to_num(torch.inf))

        order = draw_indices(site, len(site.data.train), site.generator("epoch"))
        return max(order.tensor_split(max(1, len(order) // max(4, site.batch_size))), key=gap)

    @torch.no_grad()
    def _is_random(self) -> bool:
        """Return whether a pass in training mode draws random numbers."""
        batch = first_records(self._site, 2)
        before = random_state(self._site.device)
        self._loss(batch)
        self._undo_writes()
        after = random_state(self._site.device)
        return not all(map(torch.equal, tensors_in(before), tensors_in(after)))

    def _agree_on(self, indices: Tensor) -> bool:
        with generators_kept():  # so that a dataset augments each record in the same way twice
            batches = [self._batch_of_one(index) for index in indices.split(1)]
        try:
            with _opacus_hooks(self._site.model):
                together = self._together(indices)
        except Exception:  # Opacus fails in many ways on layers that it does not know; `_alone` raises the task's own
            self.clear()
            self._undo_writes()
            return False
        if together is None:
            return False
        errors = []
        for row, alone in enumerate(map(self._alone, batches)):
            difference = [own - each[row] for own, each in zip(alone, together, strict=True)]
            errors.append(_norms(difference) / (_norms(alone) + 1e-3 * self._clip))
        tolerance = max(2e-3, *(4 * torch.finfo(parameter.dtype).eps for parameter in self.parameters))
        # Rounding can put a record on the other side of a ReLU's kink, so a few may differ by more.
        return bool(torch.cat(errors).median() <= tolerance and torch.cat(errors).max() <= 20 * tolerance)
