"""A run's newest model, put to use."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..methods.common.strategy import Strategy
from ..methods.common.weights import Layout
from ..node.config.parts import build_strategy
from ..node.config.schema import PART_KEYS, Config
from ..node.control.progress import announce
from ..node.learning.compiling import uncompiled
from ..node.learning.devices import check_device
from ..node.learning.experiment import build_task
from ..node.learning.inputs import Inputs, check_model_kept, code_changes
from ..node.storage.checkpoints import Checkpoints, load_model, model_in
from ..node.storage.run_folder import NodeFolder, RunFolder
from ..settings import SettingError
from ..tasks.base import Json, Task
from ..tasks.plugins import blame_user_code, find_class, section_of
from ..text import counted
from .choosing import choose_model

MOVABLE = ("model", "task", "method", *PART_KEYS)


def _from_checkpoint(folder: NodeFolder, model: nn.Module, strategy: Strategy) -> tuple[int, dict[str, Tensor]]:
    """The round and the model of the newest checkpoint that is whole."""

    def damaged(path: Path, reason: str) -> None:
        announce([f"{path} is damaged ({reason})"])

    checkpoint = Checkpoints(folder, Layout(model, strategy.shares, strategy.extras(model)), "cpu").load(damaged)
    if checkpoint is None:
        raise InputError(f"{folder.path} has neither a newer model file nor a checkpoint that is whole")
    return checkpoint.round, model_in(checkpoint.learner)


def _overridden(run: RunFolder, overrides: Mapping[str, Any]) -> Config:
    config = run.config(overrides)
    table = section_of(find_class(config.task, Task))
    for key in overrides:
        if key.partition(".")[0].strip().lower() not in (*MOVABLE, table):
            raise SettingError(key, f"cannot change after training; only {', '.join(MOVABLE)} and {table}.KEY can")
    return config


def task_of(run: RunFolder, config: Config, encoding: Json) -> Task:
    """The run's task, which knows of the nodes that have left and of those that were added."""
    task = build_task(config, run.roster().roster.everyone)
    task.encoding = encoding
    return task


def _load_weights(model: nn.Module, state: Mapping[str, Tensor], file: Path) -> None:
    missing, spare = model.load_state_dict(state, strict=False)
    if missing or spare:
        sides = {"only the file has": spare, "only the model has": missing}
        found = (f"{side} {counted(len(keys), 'tensor')}, such as {keys[0]}" for side, keys in sides.items() if keys)
        makers = {type(layer).__module__.partition(".")[0] for layer in model.modules()} - {"torch", "covey"}
        raise InputError(
            f"{file} does not fit the model: {'; '.join(found)}. The names come from the code of "
            f"{' and '.join(sorted(makers)) or 'the model'}; use the version and the settings that the run trained with"
        )


@dataclass(frozen=True)
class Trained:
    node: str
    round: int
    task: Task
    strategy: Strategy
    model: nn.Module
    device: torch.device

    @classmethod
    def load(
        cls, run: RunFolder, name: str | None = None, device: str = "cpu", overrides: Mapping[str, Any] | None = None
    ) -> "Trained":
        """Needs none of the training data. `overrides`, by dotted key, set the task's options or name a moved file."""
        chosen = name
        (name, saved), config = choose_model(run, name), _overridden(run, overrides or {})
        check_device(device)
        folder, strategy = run.node(name), build_strategy(config)
        about: Json = {}
        state = None
        if saved.path == folder.model:
            about, state = load_model(saved.path)
        encoding = about["encoding"] if about else run.encoding() or {}
        task, round = task_of(run, config, encoding), about.get("round", saved.round)
        task.chosen_node = chosen
        with blame_user_code("building the model and loading its weights"), torch.random.fork_rng(devices=[]):
            model = task.blank_model()
            if trained_with := Inputs.load(folder):
                changes = code_changes(trained_with, config)
                check_model_kept(trained_with, model, changes)
                announce(f"warning: since the model was trained, {change}" for change in changes)
            if state is None:
                round, state = _from_checkpoint(folder, model, strategy)
            _load_weights(model, state, saved.path)
        return cls(name, round, task, strategy, model.to(device).eval(), torch.device(device))

    def evaluate(self, data: str) -> dict[str, float]:
        with blame_user_code(f"scoring the model on {data}"), uncompiled():
            scores = self.task.score(self.model, self.task.read(data), self.device)
        announce(self.task.notices)
        return scores

    def predict(self, source: str, out: Path) -> int:
        """Returns how many rows or frames were written."""
        if out.exists() and Path(source).exists() and out.samefile(source):
            raise InputError(f"{out} is the input; choose another --out")
        with blame_user_code(f"predicting for {source}"), uncompiled():
            written = self.task.predict(self.model, source, out, self.device, self.strategy.explain)
        announce(self.task.notices)
        return written
