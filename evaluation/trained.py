"""A finished run's model, put to use."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..methods.base import Method
from ..node.checkpoints import load_model
from ..node.config import Config
from ..node.experiment import build_method, build_task, check_device
from ..node.progress import announce
from ..node.run_folder import RunFolder
from ..settings import SettingError
from ..tasks.base import Json, Task
from ..tasks.plugins import blame_user_code, find_class, section_of
from ..text import counted
from ..topology.graph import quoted

MOVABLE = ("model", "task", "method")


def choose_node(run: RunFolder, name: str | None) -> str:
    names = run.roster(name).roster.names
    for each in names if name is None else [name]:
        if run.node(each).model.exists() and (name is not None or run.node(each).history().honest):
            return each
    whose = "no node has a" if name is None else f"node {quoted(name)} has no"
    raise InputError(f"{run.path}: {whose} final model yet; finish the run with `covey resume`")


def _overridden(run: RunFolder, overrides: Mapping[str, Any]) -> Config:
    config = run.config(overrides)
    table = section_of(find_class(config.task, Task))
    for key in overrides:
        if key.partition(".")[0].strip().lower() not in (*MOVABLE, table):
            raise SettingError(key, f"cannot change after training; only {', '.join(MOVABLE)} and {table}.KEY can")
    return config


def task_of(run: RunFolder, config: Config, encoding: Json) -> Task:
    """The run's task, which knows of the nodes that have left and of those that were added."""
    roster = run.roster().roster
    task = build_task(config, list(dict.fromkeys((*roster.founders, *roster.names))))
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
    task: Task
    method: Method
    model: nn.Module
    device: torch.device

    @classmethod
    def load(
        cls, run: RunFolder, name: str | None = None, device: str = "cpu", overrides: Mapping[str, Any] | None = None
    ) -> "Trained":
        """Needs none of the training data. `overrides`, by dotted key, set the task's options or name a moved file."""
        name, config = choose_node(run, name), _overridden(run, overrides or {})
        check_device(device)
        about, state = load_model(run.node(name).model)
        task = task_of(run, config, about["encoding"])
        with blame_user_code("building the model and loading its weights"), torch.random.fork_rng(devices=[]):
            model = task.blank_model()
            _load_weights(model, state, run.node(name).model)
        return cls(name, task, build_method(config), model.to(device).eval(), torch.device(device))

    def evaluate(self, data: str) -> dict[str, float]:
        with blame_user_code(f"scoring the model on {data}"):
            scores = self.task.score(self.model, self.task.read(data), self.device)
        announce(self.task.notices)
        return scores

    def predict(self, source: str, out: Path) -> int:
        """Returns how many rows or frames were written."""
        if out.exists() and Path(source).exists() and out.samefile(source):
            raise InputError(f"{out} is the input; choose another --out")
        with blame_user_code(f"predicting for {source}"):
            written = self.task.predict(self.model, source, out, self.device, self.method.explain)
        announce(self.task.notices)
        return written
