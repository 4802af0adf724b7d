"""A run's newest model, put to use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..methods.common.random_state import seed_everything
from ..methods.common.tensors.frozen import changed_tensors, frozen_mismatch
from ..methods.common.tensors.private_state import load_entries
from ..methods.composition.strategy import Strategy
from ..node.config.parts import build_strategy
from ..node.config.schema import PART_KEYS, Config
from ..node.control.progress import announce
from ..node.learning.compiling import uncompiled
from ..node.learning.devices import check_device
from ..node.learning.experiment import build_task
from ..node.learning.inputs import Inputs, check_model_kept, code_changes
from ..node.storage.checkpoints import model_in_checkpoint
from ..node.storage.model_files import StoredModel, load_model
from ..node.storage.run_folder import NodeFolder, RunFolder
from ..node.storage.saved_models import DAMAGE, checkpoint_files
from ..seeds import derive_seed
from ..settings import SettingError
from ..tasks.base import Json, Task
from ..tasks.common.plugins import blame_user_code, find_class, section_of
from ..tasks.common.randomness import generators_kept
from ..tasks.common.scoring.scores import checked_scores
from ..text import counted
from .choosing import choose_model

MOVABLE = ("model", "task", "method", *PART_KEYS)


def _from_checkpoint(folder: NodeFolder, model: nn.Module, strategy: Strategy) -> StoredModel:
    """Return the model in the newest checkpoint that is whole."""
    extras = strategy.extras(model)
    for path in checkpoint_files(folder.path).values():
        try:
            return model_in_checkpoint(path, model, extras)
        except DAMAGE as error:
            announce([f"{path} is damaged ({error})"])
    raise InputError(f"{folder.path} has neither a newer model file nor a checkpoint that is whole")


def _build(config: Config, build: Callable[[], nn.Module]) -> nn.Module:
    """Build the model from the seed that the run used, so that frozen layers that are random come out the same."""
    with generators_kept(), uncompiled():
        seed_everything(derive_seed(config.seed, "model"), torch.device("cpu"))
        return build()


def _overridden(run: RunFolder, overrides: Mapping[str, Any]) -> Config:
    config = run.config(overrides)
    table = section_of(find_class(config.task, Task))
    for key in overrides:
        if key.partition(".")[0].strip().lower() not in (*MOVABLE, table):
            raise SettingError(key, f"cannot change after training; only {', '.join(MOVABLE)} and {table}.KEY can")
    return config


def task_of(run: RunFolder, config: Config, encoding: Json) -> Task:
    """Return the run's task, which knows of the nodes that have left and of those that were added."""
    task = build_task(config, run.roster().roster.everyone)
    task.encoding = encoding
    return task


def _load_weights(model: nn.Module, stored: StoredModel, file: Path) -> None:
    missing, spare = load_entries(model, stored.state)
    missing = [name for name in missing if name not in stored.omitted]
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
        """Load a node's model, without any training data. `overrides` set the task's options or name a moved file."""
        chosen = name
        (name, saved), config = choose_model(run, name), _overridden(run, overrides or {})
        check_device(device)
        folder, strategy = run.node(name), build_strategy(config)
        about: Json = {}
        stored = None
        if saved.path == folder.model:
            about, state = load_model(saved.path)
            stored = StoredModel(about.get("round", saved.round), state, about.get("omitted", {}))
        encoding = about["encoding"] if about else run.encoding() or {}
        task = task_of(run, config, encoding)
        task.chosen_node = chosen
        with blame_user_code("building the model and loading its weights"):
            model = _build(config, task.blank_model)
            if trained_with := Inputs.load(folder):
                changes = code_changes(trained_with, config)
                check_model_kept(trained_with, model, changes)
                announce(f"warning: since the model was trained, {change}" for change in changes)
            stored = stored or _from_checkpoint(folder, model, strategy)
            if changed_tensors(model, stored.omitted):  # a blank model need not have the frozen weights
                model = _build(config, task.model)
                if others := changed_tensors(model, stored.omitted):
                    raise frozen_mismatch(saved.path, others)
            with torch.random.fork_rng(devices=[]):  # lazy layers draw values as they take their sizes
                _load_weights(model, stored, saved.path)
        return cls(name, stored.round, task, strategy, model.to(device).eval(), torch.device(device))

    def evaluate(self, data: str) -> dict[str, float]:
        with blame_user_code(f"scoring the model on {data}"), uncompiled():
            scores = checked_scores(self.task, self.model, self.task.read(data), self.device)
        announce(self.task.notices)
        return scores

    def predict(self, source: str, out: Path) -> int:
        """Write predictions to `out`, and return how many rows or frames were written."""
        if out.exists() and Path(source).exists() and out.samefile(source):
            raise InputError(f"{out} is the input; choose another --out")
        with blame_user_code(f"predicting for {source}"), uncompiled():
            written = self.task.predict(self.model, source, out, self.device, self.strategy.explain)
        announce(self.task.notices)
        return written
