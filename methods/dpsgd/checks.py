"""Refuses the models and losses that DP-SGD cannot train, even one record at a time.

The checks take no backward pass, after which the daemons could not be forked.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ...settings import SettingError
from ...tasks.base import Batch, Task
from ...tasks.common.batching.steps import outputs_of
from ...tasks.common.randomness import generators_kept
from ..base import Site
from ..common.layers import main_tensor, tensors_in
from ..common.records import draw_indices, first_records, training_batch
from ..common.tensors.side_effects import SavedTensors, only_reads_parameters
from .per_record import FIRST_TRIAL_RECORDS, Loss, accepts_one_record

COMPARED_LOSSES = 8


def _check_layers(model: nn.Module) -> None:
    for name, layer in model.train().named_modules():
        has_running_statistics = getattr(layer, "track_running_stats", False)
        is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
        # A frozen base may keep its layers in evaluation mode, where running statistics are constants.
        if layer.training if has_running_statistics else is_batch_norm:
            raise SettingError(
                "model",
                f"layer {name} is a {type(layer).__name__}, whose statistics would escape dpsgd's noise; "
                "give a --model with GroupNorm or LayerNorm in its place",
            )


def _parameters_behind(value: Tensor) -> set[Tensor]:
    """Return the parameters that a backward pass from this value would give a gradient."""
    waiting: list[Any] = [value.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


@contextmanager
def _traceless(model: nn.Module) -> Iterator[None]:
    """Passes in here leave the model and the random generators as they were."""
    saved = SavedTensors(model)
    with torch.no_grad(), generators_kept():
        yield
    saved.restore()


def _is_read(model: nn.Module, parameters: list[nn.Parameter], loss: Loss, batch: Batch) -> bool:
    """Return whether the loss depends on any of these parameters."""
    with _traceless(model):
        usual = loss(batch)
    values = [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = torch.full_like(parameter, torch.nan)
    try:
        with _traceless(model):
            return not loss(batch).allclose(usual, equal_nan=True)
    except RuntimeError:  # some losses refuse NaN
        return True
    finally:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value


def _check_parameters_get_gradients(site: Site, loss: Loss) -> None:
    model, saved = site.model, SavedTensors(site.model)
    indices = draw_indices(site, FIRST_TRIAL_RECORDS, site.generator("trial"))
    batches = [training_batch(site, piece) for piece in indices.split(site.batch_size)]
    reached = set().union(*(_parameters_behind(loss(batch)) for batch in batches))
    saved.restore()
    # A parameter that these records do not use, as in a mixture of experts, may yet learn from others.
    unreached = {name: each for name, each in model.named_parameters() if each.requires_grad and each not in reached}
    if unreached and _is_read(model, list(unreached.values()), loss, batches[0]):
        read = (name for name in unreached if _is_read(model, [unreached[name]], loss, batches[0]))
        raise SettingError(
            "model",
            f"{next(read, next(iter(unreached)))} is used without a gradient, so dpsgd would train it on noise alone; "
            "freeze it with requires_grad_(False)",
        )


def _main_outputs(site: Site, batch: Batch) -> tuple[Tensor | None, Tensor]:
    """Return the main outputs for a batch, and the random state that the pass reached."""
    with _traceless(site.model):
        outputs = main_tensor(outputs_of(site.task, site.model, batch)[0])
        return None if outputs is None else outputs.clone(), torch.get_rng_state()


def _check_records_are_independent(site: Site) -> None:
    """A layer that normalises over the batch would have nothing left of a record that is taken alone."""
    batches = []
    for rows in ([0, 1, 2], [0, 3, 4]):
        with generators_kept():
            batches.append(training_batch(site, torch.tensor(rows) % len(site.data.train)))
    pairs = zip(*map(tensors_in, batches), strict=False)
    if not all(one.shape == other.shape and (not one.ndim or torch.equal(one[0], other[0])) for one, other in pairs):
        return  # the first record is not the same in both, as when it is padded to the longest
    (one, drawn), (other, drawn_again) = (_main_outputs(site, batch) for batch in batches)
    if one is None or other is None or len(one) != 3 or one.shape != other.shape or not torch.equal(drawn, drawn_again):
        return  # the two passes are not comparable
    tolerance = torch.finfo(one.dtype).eps ** 0.5 if one.is_floating_point() else 0.0
    if not one[0].allclose(other[0], tolerance, tolerance * float(one[0].abs().nan_to_num().max()), equal_nan=True):
        raise SettingError(
            "model",
            "its output for one record depends on the others in the batch, so dpsgd cannot bound a record's effect; "
            "normalise each record by itself, as LayerNorm does",
        )


def _check_a_record_has_a_loss(site: Site, loss: Loss) -> None:
    """A loss that only compares records, such as Cox's or a contrastive one, is 0 for each alone."""
    indices = draw_indices(site, COMPARED_LOSSES, site.generator("trial"))
    with _traceless(site.model):
        if not accepts_one_record(site, loss):
            return
        together = loss(training_batch(site, indices)).abs()
        alone = (loss(training_batch(site, index)).abs() for index in indices.split(1))
        only_compares = together > 0 and not any(each > 1e-4 * together for each in alone)
    if only_compares:
        raise SettingError(
            "method",
            "the task's loss compares the records of a batch, so none has a gradient of its own for dpsgd to clip; "
            "use a loss that is a mean over records, or fedavg",
        )


@lru_cache(maxsize=1)
def _shapes_when_new(task: Task) -> dict[str, torch.Size]:
    with generators_kept():
        buffers = task.model().named_buffers(remove_duplicate=False)
        return {name: buffer.shape for name, buffer in buffers if not nn.parameter.is_lazy(buffer)}


def _check_buffers_predate_the_data(site: Site) -> None:
    """A buffer that the trial before the start has created or sized has no earlier value to go back to."""
    for name, buffer in site.model.named_buffers():
        if name in site.start.tensors and _shapes_when_new(site.task).get(name) != buffer.shape:
            raise SettingError(
                "model",
                f"the buffer {name} is made by a forward pass, so what it takes from the data would escape dpsgd's "
                "noise; make it when the model is built",
            )


def _written_in_training(site: Site, loss: Loss) -> list[str]:
    saved = SavedTensors(site.model)
    with torch.no_grad():
        loss(first_records(site, 5))
    return saved.restore()


def check_model(site: Site, loss: Loss) -> None:
    """Raise `SettingError` if a record could move the model by more, or by less, than its own clipped gradient."""
    _check_layers(site.model)
    _check_a_record_has_a_loss(site, loss)
    if only_reads_parameters(site.model):
        return
    _check_buffers_predate_the_data(site)
    _check_parameters_get_gradients(site, loss)
    if not (written := _written_in_training(site, loss)):
        _check_records_are_independent(site)
        return
    notice = f"a forward pass changes {written[0]}; dpsgd undoes that, and takes such a batch's records one at a time"
    if notice not in site.task.notices:
        site.task.notices.append(notice)
