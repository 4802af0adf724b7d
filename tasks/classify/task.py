"""The task itself: from a source's pool to each node's parts, and the model, loss and scores."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import StackDataset, TensorDataset

from ...errors import InputError
from ..base import Batch, Explain, Json, Parts, Samples, Setup, Task, take
from ..dealing import NOT_HELD_OUT
from ..plugins import blame_user_code, is_user_code
from ..predictions import class_columns, write_columns
from .arrays import agree_on_arrays
from .classes import agree_on_classes, targets_of
from .features import agree_on_table
from .models import build_model, suited_to
from .options import ClassifyOptions
from .pool import Array, Pool, Request
from .sources import Source
from .splits import Rows, Split, deal, describe_groups


@dataclass(frozen=True)
class Dealt:
    """A source that has been read, and the rows of each node that draws on it."""

    pool: Pool
    rows: dict[str, Rows]

    @cached_property
    def survey(self) -> Json:
        return self.pool.inputs.survey(np.sort(np.concatenate([rows.train for rows in self.rows.values()])))


def _paired(inputs: Samples, targets: Samples) -> Samples:
    return TensorDataset(inputs, targets) if isinstance(inputs, Tensor) else StackDataset(inputs, targets)


class Classify(Task):
    name = "classify"
    Options = ClassifyOptions
    classifies = True
    options: ClassifyOptions

    def __init__(self, setup: Setup, options: ClassifyOptions) -> None:
        super().__init__(setup, options)
        self._source = Source.parse(setup.data)
        known = self._source.known
        self._split = Split.parse(setup.split or (known.split if known else "iid"))
        self._read: dict[Source, Dealt] = {}

    def _dealt(self, node: str) -> Dealt:
        source, setup = self._source.of(node), self.setup
        if source not in self._read:
            pool = source.read(Request(self.options, self.notices, setup.label, self._split.column, self.encoding))
            split, nodes = (Split(), (node,)) if self._source.per_node else (self._split, setup.nodes)
            dealt = self._read[source] = Dealt(pool, deal(pool, split, nodes, setup.seed, self.options))
            if split.column and not source.known:
                self.notices.append(f"by {split.column}: {describe_groups(pool.groups[split.column], dealt.rows)}")
        return self._read[source]

    def survey(self, node: str) -> Json:
        """Nodes that split one source all give the survey of the whole, so each can reach the encoding alone."""
        dealt = self._dealt(node)
        named = {} if self.options.classes else {"classes": dealt.pool.classes}
        return dealt.survey | named | {"numbered": dealt.pool.numbered}

    def agree(self, surveys: Mapping[str, Json]) -> Json:
        if not self._source.per_node:
            surveys = dict(list(surveys.items())[:1])
        elif self.setup.split:
            self.notices.append(f"each node has its own data, so the split {self.setup.split} is not applied")
        sites = list(surveys.values())
        classes = list(self.options.classes) or agree_on_classes([site["classes"] for site in sites], self.setup.data)
        encoding = {"classes": classes, "numbered": all(site["numbered"] for site in sites)}
        if "columns" in sites[0]:
            return encoding | agree_on_table(surveys, not self._source.per_node, self.notices)
        return encoding | agree_on_arrays(surveys)

    def _samples(self, pool: Pool, rows: Array, shift: int = 0) -> Samples:
        classes = self.encoding["classes"]
        targets = torch.from_numpy((targets_of(pool, rows, classes) + shift) % len(classes))
        return _paired(pool.inputs.encode(rows, self.encoding), targets)

    def data(self, node: str) -> Parts:
        dealt, shift = self._dealt(node), self.setup.nodes.index(node) % self.options.label_groups
        return Parts(*(self._samples(dealt.pool, rows, shift) for rows in dealt.rows[node]))

    def origins(self, node: str) -> Rows:
        """Where each of a node's samples came from: its image file, or its row of the source, counted from 1."""
        dealt = self._dealt(node)
        return Rows(*(dealt.pool.origins_of(rows) for rows in dealt.rows[node]))

    def _new_pool(self, path: str, labelled: bool) -> tuple[Pool, Array]:
        request = Request(self.options, self.notices, self.setup.label, encoding=self.encoding, labelled=labelled)
        pool = Source.parse(path).read(request)
        return pool, np.arange(len(pool.labels))

    def read(self, path: str) -> Samples:
        if any(self._source.of(node).overlaps(Source.parse(path)) for node in self.setup.nodes):
            self._tell_once(f"{path}: {NOT_HELD_OUT}")
        return self._samples(*self._new_pool(path, labelled=True))

    def inputs(self, path: str) -> Tensor:
        """The model's inputs for new data, which needs no labels, all in memory."""
        pool, rows = self._new_pool(path, labelled=False)
        inputs = pool.inputs.encode(rows, self.encoding)
        return inputs if isinstance(inputs, Tensor) else torch.stack([inputs[row] for row in rows])

    def predict(self, model: nn.Module, source: str, out: Path, device: torch.device, explain: Explain) -> int:
        pool, rows = self._new_pool(source, labelled=False)
        samples = _paired(pool.inputs.encode(rows, self.encoding), torch.from_numpy(rows))
        logits, _ = self.outputs(model.eval(), samples, device)
        origins = pool.origins_of(rows)
        columns = class_columns(explain(logits), self.encoding["classes"])
        return write_columns(out, {"file" if origins.dtype.kind == "U" else "row": origins.tolist(), **columns})

    @property
    def _model_name(self) -> str:
        known = self._source.known
        return self.setup.model or (known and known.model) or suited_to(self.encoding["shape"])

    def model(self) -> nn.Module:
        return build_model(self._model_name, self.encoding["shape"], len(self.encoding["classes"]))

    def _tell_once(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)

    def check(self, model: nn.Module, parts: Parts) -> None:
        self._read.clear()  # every node has its parts by now, and the daemons need not inherit the sources
        name, classes = self._model_name, len(self.encoding["classes"])
        inputs, _ = take(parts.train, torch.arange(2))
        with blame_user_code(f"running {name} on a {inputs.dtype} batch of shape {list(inputs.shape)}"):
            logits = model(inputs)
        fits = isinstance(logits, Tensor) and logits.is_floating_point() and logits.shape[:-1] == (2,)
        # Class numbers say only how many classes there are at least.
        if fits and logits.shape[1] > classes and self.encoding["numbered"]:
            self._tell_once(f"{name} has {logits.shape[1]} outputs, but the labels run only from 0 to {classes - 1}")
        elif not fits or logits.shape[1] != classes:
            gave = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise InputError(
                f"{name} gives {gave} for 2 samples, but the data has {classes} classes; "
                f"return logits of shape [2, {classes}]"
            )
        if self.encoding.get("integers") and not is_user_code(name):
            self._tell_once(
                f"{name} takes the integers in x as amounts; for token ids, give a --model that embeds them"
            )

    def batches(self, samples: Samples, size: int, generator: torch.Generator) -> Iterable[Batch]:
        """As many batches as usual, but even: a last step on two or three samples can wreck a model with BatchNorm."""
        order = torch.randperm(len(samples), generator=generator)
        return (take(samples, indices) for indices in order.tensor_split(math.ceil(len(order) / size)))

    # The function itself, since training knows it by sight and has a faster way to its gradient.
    loss = staticmethod(nn.functional.cross_entropy)  # type: ignore[assignment]

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        return {"accuracy": int((outputs.argmax(1) == targets).sum()) / len(targets)}
