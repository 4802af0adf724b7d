"""Each record's own gradient, from Opacus, and the checks that a model lets Opacus find it.

The checks take no backward pass, after which the daemons could not be forked.
"""

import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ...settings import SettingError
from ...tasks.base import Batch, Task
from ...tasks.batches import take
from ..base import Site
from ..common.side_effects import SavedTensors, generators_kept, only_reads_parameters

TRIAL_RECORDS = 3
TRACED_RECORDS = 64

Loss = Callable[[Batch], Tensor]


@contextmanager
def per_record_gradients(model: nn.Module) -> Iterator[None]:
    from opacus import GradSampleModule

    for layer in model.train().modules():
        if getattr(layer, "inplace", False):  # Opacus's hooks need each layer's output untouched
            layer.inplace = False  # type: ignore[assignment]
    hooked = GradSampleModule(model)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")
            yield
    finally:
        hooked.to_standard_module()


def _check_layers(model: nn.Module) -> None:
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator

    for name, layer in model.named_modules():
        # Opacus overlooks such layers when they have nothing to train.
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False):
            raise SettingError(
                "model",
                f"layer {name} is a {type(layer).__name__}, whose statistics would escape dpsgd's noise; "
                "give a --model with GroupNorm or LayerNorm in its place",
            )
    if faults := ModuleValidator.validate(model.train()) + GradSampleModule.validate(model):
        reason = textwrap.shorten(str(faults[0]).partition(". ")[0], 200, placeholder=" ...")
        raise SettingError("model", f"Opacus cannot train it ({reason}); try opacus.validators.ModuleValidator.fix")


def _check_records_stay_apart(site: Site) -> None:
    """Opacus clips each row of a layer's input, so a record that is spread over several rows would weigh more."""
    from opacus.layers.dp_rnn import RNNLinear

    inputs, _ = take(site.data.train, torch.arange(TRIAL_RECORDS) % len(site.data.train))
    with per_record_gradients(site.model):
        site.model(inputs)
    for name, layer in site.model.named_modules():
        for seen in vars(layer).pop("activations", ()):
            if len(seen[0]) != TRIAL_RECORDS and not isinstance(layer, RNNLinear):  # which has time first
                raise SettingError(
                    "model",
                    f"layer {name} gets {len(seen[0])} rows for {TRIAL_RECORDS} records, so dpsgd cannot clip each "
                    "record's gradient; keep the records along the first axis",
                )


def unseen_use(name: str) -> SettingError:
    return SettingError(
        "model",
        f"{name} is used outside a call of its own layer, where dpsgd gets no per-record gradient for it; "
        "call the layer, or tie the weight to a second layer and call that",
    )


def _steps_behind(value: Tensor) -> set[Any]:
    """The nodes of the graph that a backward pass from this value would visit."""
    waiting: list[Any] = [value.grad_fn]
    seen = set()
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return seen


def _parameters_in(steps: set[Any]) -> set[Tensor]:
    return {step.variable for step in steps if hasattr(step, "variable")}


def _hooked_layers(model: nn.Module) -> list[nn.Module]:
    """Opacus sees a parameter's use only during a call of one of these."""
    hooks_before = {layer: len(layer._forward_hooks) for layer in model.modules()}
    with per_record_gradients(model):
        return [layer for layer, count in hooks_before.items() if len(layer._forward_hooks) > count]


def _trace(layers: list[nn.Module], loss: Loss, batch: Batch) -> tuple[set[Tensor], set[Tensor]]:
    """Return the parameters that get a gradient, and those of the layers with a call that leads to none."""
    calls: list[tuple[nn.Module, Any]] = []

    def note(layer: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.grad_fn:
            # A change in place replaces a view's node, but keeps that of its base.
            calls.append((layer, (output if output._base is None else output._base).grad_fn))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        steps = _steps_behind(loss(batch))
    return _parameters_in(steps), {
        own for layer, step in calls if step and step not in steps for own in layer.parameters()
    }


@contextmanager
def _hidden_in_their_layers(model: nn.Module, layers: list[nn.Module]) -> Iterator[None]:
    """Autograd records only those uses of a parameter that are outside these layers."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    calls: list[list[nn.Parameter]] = []

    def enter(layer: nn.Module, _: object) -> None:
        calls.append([parameter for parameter in layer.parameters() if parameter.requires_grad])
        _track(calls[-1], False)

    with ExitStack() as hooks:
        hooks.callback(_track, trained, True)
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(lambda *_: _track(calls.pop(), True), prepend=True))
        yield


def _track(parameters: list[nn.Parameter], tracked: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(tracked)


def _outputs(model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs of a pass that leaves no trace, and the random state that it reached."""
    saved = SavedTensors(model)
    with torch.no_grad(), generators_kept():
        reached = model(inputs).clone(), torch.get_rng_state()
    saved.restore()
    return reached


def _is_read(model: nn.Module, parameters: list[nn.Parameter], inputs: Tensor) -> bool:
    """Whether the outputs depend on any of these."""
    usual, values = _outputs(model, inputs)[0], [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = torch.full_like(parameter, torch.nan)
    try:
        return not _outputs(model, inputs)[0].allclose(usual, equal_nan=True)
    finally:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value


def _check_gradients_are_seen(site: Site, loss: Loss) -> None:
    model, saved = site.model, SavedTensors(site.model)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    records = torch.randperm(len(site.data.train), generator=site.generator("trial"))[:TRACED_RECORDS]
    batches = [take(site.data.train, some) for some in records.split(site.batch_size)]
    layers = _hooked_layers(model)
    traces = [_trace(layers, loss, batch) for batch in batches]
    with _hidden_in_their_layers(model, layers):
        unseen = set().union(*(_parameters_in(_steps_behind(loss(batch))) for batch in batches))
    saved.restore()
    reached = set().union(*(found for found, _ in traces))
    unfinished = set().union(*(found & in_vain for found, in_vain in traces))  # Opacus waits for every call's gradient
    for name, parameter in trained.items():
        if parameter in unseen:
            raise unseen_use(name)
        if parameter in unfinished:
            raise SettingError(
                "model",
                f"{name} gets no per-record gradient, as one call of its layer does not lead to the loss; "
                "make that call under torch.no_grad()",
            )
    # A parameter that these records do not use, as in a mixture of experts, may yet learn from others.
    unreached = {name: parameter for name, parameter in trained.items() if parameter not in reached}
    if unreached and _is_read(model, list(unreached.values()), inputs := batches[0][0]):
        name = next((name for name in unreached if _is_read(model, [unreached[name]], inputs)), next(iter(unreached)))
        raise SettingError(
            "model",
            f"{name} is used without a gradient, so dpsgd would train it on noise alone; "
            "freeze it with requires_grad_(False)",
        )


def _check_records_are_independent(site: Site) -> None:
    """Clipping bounds a record's own gradient, and not what the record does to those of the others in its batch."""
    first, other = (
        take(site.data.train, torch.tensor(rows) % len(site.data.train))[0] for rows in ([0, 1, 2], [0, 3, 4])
    )
    (one, drawn), (another, drawn_again) = (_outputs(site.model, inputs) for inputs in (first, other))
    if len(one) != len(first) or one.shape != another.shape or not torch.equal(drawn, drawn_again):
        return  # the two passes are not comparable
    tolerance = torch.finfo(one.dtype).eps ** 0.5
    if not one[0].allclose(another[0], tolerance, tolerance * float(one[0].abs().nan_to_num().max()), equal_nan=True):
        raise SettingError(
            "model",
            "its output for one record depends on the others in the batch, so dpsgd cannot bound a record's effect; "
            "normalise each record by itself, as LayerNorm does",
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


def _written_in_training(site: Site) -> list[str]:
    saved = SavedTensors(site.model)
    with torch.no_grad():
        site.model(take(site.data.train, torch.arange(5) % len(site.data.train))[0])
    return saved.restore()


def check_model(site: Site, loss: Loss) -> None:
    """Raise `SettingError` if a record could move the model by more, or by less, than its own clipped gradient."""
    _check_layers(site.model)
    saved = SavedTensors(site.model)
    _check_records_stay_apart(site)
    saved.restore()
    if only_reads_parameters(site.model):
        return
    _check_buffers_predate_the_data(site)
    _check_gradients_are_seen(site, loss)
    if not (written := _written_in_training(site)):
        _check_records_are_independent(site)
        return
    notice = f"a forward pass changes {written[0]}; dpsgd undoes that, and takes such a batch's records one at a time"
    if notice not in site.task.notices:
        site.task.notices.append(notice)
