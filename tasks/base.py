"""What a task supplies: the data, the model, the base loss and the scores."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from ..errors import InputError
from ..panels import Panel, RunView
from ..seeds import derive_seed
from ..settings import Settings
from .baseline import Baseline, baseline_of
from .batches import LABELS, take
from .batches import Batch as Batch
from .batches import Samples as Samples
from .holdout import FORMAT_1, divide_rows
from .own_loop import Training
from .plugins import load_object
from .predictions import class_columns, number_columns, write_columns

Json = dict[str, Any]

Explain = Callable[[Tensor], dict[str, Tensor]]
"""From logits to `probabilities` and any other columns to put beside a prediction."""

SCORING_BATCH = 256
NODE = "{node}"
"""Stands for each node's name in the path of its data."""


@dataclass(frozen=True)
class Parts:
    """One node's data. Validation is for judging peers; test is only ever reported."""

    train: Samples
    validation: Samples
    test: Samples


@dataclass(frozen=True)
class Setup:
    """The run's options that concern a task."""

    nodes: tuple[str, ...]
    data: str = "watch"
    split: str | None = None
    model: str | None = None
    label: str | None = None
    seed: int = 0
    batch_size: int = 32

    def source(self, node: str) -> str:
        return self.data.replace(NODE, node)


class Step(NamedTuple):
    """What a model made of one batch."""

    loss: Tensor
    outputs: Any = None
    targets: Any = None


class Task:
    """Subclass this, and give at least `data`, `model` and `loss`.

    A run calls `survey` for each node whose data is at hand, `agree` once on the surveys, and then the rest.
    `evaluate` and `predict` set `encoding` from the run folder, and call neither those two nor `data`.
    """

    name: ClassVar[str]
    Options: ClassVar[type[Settings]] = Settings
    """The settings under the task's own table of the config file."""

    defaults: ClassVar[dict[str, Any]] = {}
    """Run settings, by dotted key, that suit the task where the user sets none."""

    classifies: ClassVar[bool] = False
    """Whether the model returns logits and the targets are class numbers."""

    higher_is_better: ClassVar[dict[str, bool]] = {}
    """Which way each of the task's scores is better, by name. `loss` and `accuracy` need no entry."""

    chosen_node: str | None = None
    """In `evaluate` and `predict`, the node that the user named, if any."""

    def __init__(self, setup: Setup, options: Settings) -> None:
        directions = self.higher_is_better
        if not isinstance(directions, dict) or not all(isinstance(value, bool) for value in directions.values()):
            raise InputError(
                f'{type(self).__name__}.higher_is_better should give True or False by score, as in {{"mae": False}}'
            )
        self.setup = setup
        self.options = options
        self.encoding: Json = {}
        self.notices: list[str] = []
        """Lines to show the user before training, such as a count of empty cells."""
        self.warnings: list[dict[str, str]] = []
        self.guessing_baseline: Baseline | None = None
        """How the model that `score` last saw compares with guessing. It is logged with the round."""

    def warn(self, kind: str, text: str) -> None:
        """Give a reason to doubt the run's scores. It is shown before training, at the end and in the summary."""
        if (warning := {"kind": kind, "text": text}) not in self.warnings:
            self.warnings.append(warning)
            self.notices.append(f"warning: {text}")

    def survey(self, node: str) -> Json:
        """What the others must know of this node's data to encode theirs alike. It leaves the node."""
        return {}

    def agree(self, surveys: Mapping[str, Json]) -> Json:
        """The one encoding that all nodes use. It is stored in the run folder."""
        return {}

    def data(self, node: str) -> Parts:
        raise InputError(f"{type(self).__name__} needs a method data(self, node) that returns Parts")

    def model(self) -> nn.Module:
        if self.setup.model is None:
            raise InputError(f"{type(self).__name__} needs a method model(self), or give --model file.py:callable")
        model: nn.Module = load_object(self.setup.model)()
        return model

    def blank_model(self) -> nn.Module:
        """The model with any weights, to load a finished run's into. Override it to spare a download."""
        return self.model()

    def head(self, model: nn.Module, parts: Parts) -> nn.Module | None:
        """A node's own training loss with weights, called like `loss` and in its place. It never leaves the node."""
        return None

    def run_batch(self, model: nn.Module, batch: Batch) -> Tensor | tuple[Any, ...]:
        """Run the model on a batch. Return the mean loss, or `(loss, outputs, targets)` for scores beside the loss."""
        if isinstance(batch, Mapping):
            outputs, targets = model(**batch), batch.get(LABELS)
            if type(self).loss is Task.loss:
                return Step(outputs["loss"], outputs.get("logits"), targets)
        else:
            outputs, targets = model(batch[0]), batch[1]
        return Step(self.loss(outputs, targets), outputs, targets)

    def class_logits(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor] | None:
        """A row of logits for each prediction, and its true class number. None if the outputs are not of that kind."""
        is_table = isinstance(outputs, Tensor) and outputs.ndim == 2 and outputs.shape[1] > 1
        return (outputs, targets) if self.classifies and is_table and targets.ndim == 1 else None

    def train_round(self, training: Training) -> Mapping[str, float] | None:
        """Override this to train with a loop of your own. It may return numbers to report, such as `loss`."""
        raise NotImplementedError

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The mean loss of a batch."""
        raise InputError(f"{type(self).__name__} needs a method loss(self, outputs, targets)")

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """Scores over a whole part. The first is the headline; `loss` is added."""
        return {}

    def optimiser(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer | None:
        """An optimiser of the task's own, or None for the one in the run's settings."""
        return None

    def check(self, model: nn.Module, parts: Parts) -> None:
        """Raise if the model does not fit the data. Runs before any daemon starts."""
        inputs, targets = take(parts.train, torch.arange(min(2, len(parts.train))))
        self.loss(model(inputs), targets)

    def unused_settings(self) -> dict[str, str]:
        """Why each of these settings, by dotted key, has no effect on this data. A new run refuses those given."""
        return {}

    def check_batch_size(self, size: int) -> None:
        """Raise if `batches` cannot make batches of this size."""

    def batches(self, samples: Samples, size: int, generator: torch.Generator) -> Iterable[Batch]:
        """One epoch of training batches."""
        return (take(samples, indices) for indices in torch.randperm(len(samples), generator=generator).split(size))

    def outputs(self, model: nn.Module, samples: Samples, device: torch.device) -> tuple[Tensor, Tensor]:
        """A model's outputs on the samples, and their targets, on the CPU."""
        with torch.no_grad():
            pairs = [(model(inputs.to(device)).cpu(), targets) for inputs, targets in _in_order(samples)]
        return torch.cat([outputs for outputs, _ in pairs]), torch.cat([targets for _, targets in pairs])

    def score(self, model: nn.Module, samples: Samples, device: torch.device) -> dict[str, float]:
        outputs, targets = self.outputs(model, samples, device)
        scores = {name: float(value) for name, value in self.metrics(outputs, targets).items()}

        def loss_of(outputs: Tensor) -> float:
            return float(self.loss(outputs.to(device), targets.to(device)))

        self.guessing_baseline = baseline_of(outputs, targets, loss_of, self.classifies or "accuracy" in scores)
        return scores | {"loss": loss_of(outputs)}

    def read(self, path: str) -> Samples:
        """New samples, for `evaluate` and `predict`. Where targets are not known, `predict` is content with zeros."""
        raise InputError(
            f"{type(self).__name__} needs a method read(self, path) that returns a Dataset of (input, target), "
            "to evaluate or predict on new data"
        )

    def predict(self, model: nn.Module, source: str, out: Path, device: torch.device, explain: Explain) -> int:
        """Write the model's outputs for what `read` gives as a CSV file, and return the number of rows."""
        outputs, _ = self.outputs(model.eval(), self.read(source), device)
        if self.classifies:
            columns = class_columns(explain(outputs), self.encoding.get("classes", ()))
        else:
            columns = number_columns({"output": outputs})
        return write_columns(out, {"row": range(1, len(outputs) + 1), **columns})

    def panels(self, run: RunView) -> Iterable[Panel]:
        """The task's own part of `covey report`. `encoding` is set from the run folder."""
        return ()

    def divide(self, samples: Samples, node: str) -> Parts:
        """A seeded 70/10/20 division, for samples that are independent of one another."""
        pieces = divide_rows(samples, derive_seed(self.setup.seed, node, "parts"), FORMAT_1 in self.encoding)
        if isinstance(samples, TensorDataset):
            return Parts(*(TensorDataset(*take(samples, piece)) for piece in pieces))
        return Parts(*(Subset(samples, piece.tolist()) for piece in pieces))


def _in_order(samples: Samples) -> Iterator[Batch]:
    return (take(samples, indices) for indices in torch.arange(len(samples)).split(SCORING_BATCH))
