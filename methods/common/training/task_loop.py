"""Runs a task's own training loop, `Task.train_round`, with the run's trainer and settings applied through hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ....activity import note_step
from ....errors import InputError
from ....settings import SettingError
from ....tasks.common.batching.batches import Batch, to_device
from ....tasks.common.batching.own_loop import Stateful, Training
from ....tasks.common.hooks import is_overridden
from ..progress import LOOP_KEYS
from ..site import Site
from ..tensors.frozen import is_dense
from ..tensors.private_state import checksum
from .resuming import resumable_groups
from .round_batches import round_batches
from .stepping import Stepper

MEMORY_KEY = "train_round"


def refuse_own_loop(site: Site) -> None:
    """Raise `SettingError` if the task has its own loop. It is for a trainer that changes the loss or the batches."""
    if is_overridden(site.task.train_round):
        raise SettingError(
            "trainer",
            f"this trainer has its own loss or loop, so it cannot be used with {_hook_name(site)}; "
            "use --trainer plain or a method such as fedavg or fedprox, or remove train_round",
        )


def _hook_name(site: Site) -> str:
    return f"{type(site.task).__name__}.train_round"


class _Loader:
    def __init__(self, site: Site) -> None:
        self._site, self._batches = site, round_batches(site)
        self.was_used = False

    def __len__(self) -> int:
        return self._batches.count()

    def __iter__(self) -> Iterator[Batch]:
        return self._on_device(self._batches.groups())

    def resumable(self, *stateful: Stateful) -> Iterator[Batch]:
        return self._on_device(resumable_groups(self._site, self._batches, stateful))

    def _on_device(self, groups: Iterator[list[Batch]]) -> Iterator[Batch]:
        self.was_used = True
        for (batch,) in groups:
            note_step()
            yield to_device(batch, self._site.device)


def run_task_loop(site: Site, adjust: Callable[[], None] | None) -> dict[str, float]:
    """Train by the task's own loop. Returns the numbers that it reports, and its optimiser steps if it took any.

    Raises `SettingError` for a setting, or an `adjust`, that cannot reach that loop.
    """
    name, given = _hook_name(site), site.loop.given()
    for setting in sorted(given.keys() & {"accumulate", "precision"}):
        raise SettingError(LOOP_KEYS[setting], f"has no effect, as {name} runs its own backward pass; do it there")
    if not (site.loop.steps or site.epochs):
        return {"steps": 0}
    hooked = [LOOP_KEYS[setting] for setting in ("clip", "warmup") if setting in given] + ["trainer"] * bool(adjust)
    norms, checksums = _parameter_norms(site) if hooked else None, _checksums(site)
    loader, earlier, others = _Loader(site), site.progress.steps, []
    with (
        Stepper(site, adjust).hooked(),
        register_optimizer_step_post_hook(lambda stepped, *_: others.append(stepped is not site.optimiser)),
    ):
        returned = site.task.train_round(_training(site, loader))
    site.model.zero_grad()  # no checkpoint holds gradients, so none may reach the next round
    site.private.zero_grad()
    steps = site.progress.steps - earlier
    if hooked and not steps and norms != _parameter_norms(site):
        raise SettingError(hooked[0], f"acts on the steps of training.optimiser, and {name} trains without it")
    if "steps" in given and not loader.was_used:
        raise SettingError("steps", f"has no effect, as {name} never iterates training.batches; leave it out")
    if checksums == _checksums(site):  # whatever it stepped was not this model, so a run of such rounds fails
        return _as_numbers(returned, name) | {"steps": 0}
    steps = steps or sum(others)
    return ({"steps": steps} if steps or norms is not None else {}) | _as_numbers(returned, name)


def _training(site: Site, loader: _Loader) -> Training:
    for group in site.optimiser.param_groups:
        if "max_lr" not in group:  # one-cycle schedules keep their own
            group["initial_lr"] = group["lr"]  # or a new scheduler would start from the first round's rate
    site.private.train()
    return Training(
        model=site.model.train(),
        optimiser=site.optimiser,
        batches=loader,
        samples=site.data.train,
        epochs=site.epochs,
        batch_size=site.batch_size,
        device=site.device,
        head=getattr(site.private, "head", None),
        memory=site.memory.setdefault(MEMORY_KEY, {}),
        node=site.name,
        round=site.round,
        rounds=site.rounds,
    )


def _checksums(site: Site) -> list[object]:
    """Return a list that differs once the model or a private module has changed. Frozen tensors are left out."""
    frozen = site.start.layout.frozen
    entries = [entry for name, entry in site.model.state_dict().items() if name not in frozen]
    entries += site.private.state_dict().values()
    return [checksum(entry) if is_dense(entry) else object() for entry in entries]  # other state may have changed


def _parameter_norms(site: Site) -> list[float]:
    parameters = (parameter for group in site.optimiser.param_groups for parameter in group["params"])
    return [float(torch.linalg.vector_norm(parameter.detach())) for parameter in parameters]


def _as_numbers(returned: object, name: str) -> dict[str, float]:
    if returned is None:
        return {}
    if isinstance(returned, Mapping) and all(type(key) is str for key in returned):
        with suppress(TypeError, ValueError, RuntimeError):
            return {key: _as_number(value) for key, value in returned.items()}
    raise InputError(f'{name} returned {returned!r:.80}; return nothing, or numbers by name, as in {{"loss": 0.3}}')


def _as_number(value: object) -> float:
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, int | float):
        raise TypeError
    return number
