"""Builds and uses the tasks of `batch_tasks`."""

import csv

import torch

from covey.settings import Settings
from covey.tasks.base import Setup

CPU = torch.device("cpu")


def build(kind, batch_size=8, **members):
    task = type(kind.__name__, (kind,), members)(Setup(("0",), batch_size=batch_size), Settings())
    torch.manual_seed(0)
    return task, task.model().eval()


def predicted(task, model, folder):
    task.predict(model, "new", folder / "out.csv", CPU, lambda logits: {"probabilities": logits.softmax(1)})
    return list(csv.DictReader((folder / "out.csv").read_text().splitlines()))
