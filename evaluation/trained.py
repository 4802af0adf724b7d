"""A finished run's model, put to use."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ..errors import InputError
from ..methods.base import Method
from ..node.checkpoints import load_model
from ..node.experiment import build_method, build_task, check_device
from ..node.progress import announce
from ..node.run_folder import RunFolder
from ..tasks.base import Task
from ..tasks.plugins import blame_user_code
from ..topology.graph import quoted


def _choose_node(run: RunFolder, name: str | None) -> str:
    names = run.roster(name).roster.names
    for each in names if name is None else [name]:
        if run.node(each).model.exists() and (name is not None or run.node(each).history().honest):
            return each
    whose = "no node has a" if name is None else f"node {quoted(name)} has no"
    raise InputError(f"{run.path}: {whose} final model yet; finish the run with `covey resume`")


@dataclass(frozen=True)
class Trained:
    node: str
    task: Task
    method: Method
    model: nn.Module
    device: torch.device

    @classmethod
    def load(cls, run: RunFolder, name: str | None = None, device: str = "cpu") -> "Trained":
        """Needs the user's model file where the run had it, but none of the training data."""
        name, config = _choose_node(run, name), run.config()
        check_device(device)
        about, state = load_model(run.node(name).model)
        task = build_task(config, run.roster().roster.founders)
        task.encoding = about["encoding"]
        with blame_user_code("building the model and loading its weights"):
            model = task.model()
            model.load_state_dict(state, strict=True)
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
