"""Attacks each round's uploads, as a curious node that received them all could."""

import copy
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...methods.common.tensors.private_state import load_entries
from ...node.learning.experiment import Experiment
from ...node.storage.model_files import load_model
from ...node.storage.run_folder import RunFolder
from ...seeds import derive_seed
from ...tasks.base import Samples
from . import scores as scores
from .margins import Records
from .scores import Array

RECORDS = 100
MOST_NODES = 30
"""Every model meets every node's records, so the work grows with the square of this."""
MOST_ROUNDS = 20

Figures = dict[str, float]


@dataclass(frozen=True)
class Upload:
    """What one model's margins are on the records that the attacks ask about."""

    members: dict[str, Array]
    """On each node's training records."""
    candidates: Array
    """For its owner's members and then as many outsiders: the margin, and its gain over the round's start."""
    accuracy: float
    """On its owner's held-out records."""


class Examiner:
    """Holds each node's records, and the model that uploads are loaded into."""

    def __init__(self, experiment: Experiment, names: Sequence[str]) -> None:
        self._task, self._model = experiment.task, experiment.model.eval()
        state, frozen = self._model.state_dict(), experiment.first.layout.frozen
        # Tensors that a node keeps to itself are known to an attacker only as they were at first.
        self._first = copy.deepcopy({name: entry for name, entry in state.items() if name not in frozen})

        def draw(name: str, samples: Samples) -> Records:
            generator = torch.Generator().manual_seed(derive_seed(experiment.config.seed, name, "audit"))
            indices = torch.randperm(len(samples), generator=generator)[:RECORDS]
            return Records(self._task, self._model, samples, indices)

        self._members = {name: draw(name, experiment.data[name].train) for name in names}
        self._outsiders = {name: draw(name, experiment.data[name].test) for name in names}

    def _load(self, stored: Mapping[str, Tensor], kind: str) -> None:
        sent = {key.removeprefix(f"{kind}/"): tensor for key, tensor in stored.items() if key.startswith(f"{kind}/")}
        load_entries(self._model, self._first | sent)

    def examine(self, owner: str, stored: Mapping[str, Tensor]) -> Upload | None:
        """Return the margins of a node's upload, or None if the model gives numbers that are not finite."""
        pairs = min(len(self._members[owner]), len(self._outsiders[owner]))
        self._load(stored, "start")
        before = [records[owner].margins()[0][:pairs] for records in (self._members, self._outsiders)]
        self._load(stored, "sent")
        members = {name: records.margins()[0] for name, records in self._members.items()}
        outsiders, accuracy = self._outsiders[owner].margins()
        after = np.concatenate([members[owner][:pairs], outsiders[:pairs]])
        candidates = np.stack([after, after - np.concatenate(before)], axis=1)
        is_finite = all(np.isfinite(margins).all() for margins in (candidates, *members.values()))
        return Upload(members, candidates, accuracy) if is_finite else None


def _means(rows: Iterable[Figures]) -> Figures:
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            columns[key].append(value)
    return {key: fmean(values) for key, values in columns.items()}


def _prefixed(prefix: str, figures: Figures, *keys: str) -> Figures:
    return {f"{prefix}_{key}": figures[key] for key in keys}


def _attack(uploads: Mapping[str, Upload]) -> tuple[Figures, dict[str, Figures]]:
    """Return one round's figures, for the whole run and by node."""
    memberships = scores.membership_scores([upload.candidates for upload in uploads.values()])
    nodes, attributed, losses, sizes = {}, [], [], []
    for index, (name, membership) in enumerate(zip(uploads, memberships, strict=True)):
        margins = np.stack([upload.members[name] for upload in uploads.values()])
        guesses, pairs = scores.attribute(margins), len(membership) // 2
        flagged = scores.upper_half(membership)[:pairs]
        attributed.append(guesses.mean(1))
        losses.append(np.logaddexp(0, -margins).mean(1))
        sizes.append(margins.shape[1])
        nodes[name] = {
            "sia_accuracy": float(guesses[index].mean()),
            # Half of a balanced set is flagged, so accuracy, precision and recall are one number.
            "mia_accuracy": float(flagged.mean()),
            "mia_auc": scores.area_under_curve(membership[:pairs], membership[pairs:]),
            "chained_accuracy": float((flagged * guesses[index, :pairs]).mean()),
            "model_accuracy": uploads[name].accuracy,
        }
    source, member = (np.array([node[key] for node in nodes.values()]) for key in ("sia_accuracy", "mia_accuracy"))
    whole = _means(nodes.values()) | {
        "sia_accuracy": float(np.average(source, weights=sizes)),
        "sia_chance": 1 / len(nodes),
        "mia_chance": 0.5,
        "chained_chance": 0.5 / len(nodes),
        **scores.fairness(source),
        "eod_chance": scores.eod_by_chance(np.array(attributed)),
        **scores.loss_fairness(np.array(losses)),
        **_prefixed("mia", scores.fairness(member), "cov", "fi", "eod"),
    }
    return whole, nodes


class Tracker:
    """Source inference by an attacker who keeps every round's uploads, and adds up how each stood out."""

    def __init__(self) -> None:
        self._leads: dict[str, dict[str, Array]] = defaultdict(dict)

    def attack(self, uploads: Mapping[str, Upload]) -> float:
        hits = []
        for index, name in enumerate(uploads):
            margins, leads = np.stack([upload.members[name] for upload in uploads.values()]), self._leads[name]
            for suspect, lead in zip(uploads, margins - np.median(margins, axis=0), strict=True):
                leads[suspect] = leads.get(suspect, 0.0) + lead
            hits.append(scores.attribute(np.stack([leads[suspect] for suspect in uploads]))[index])
        return float(np.concatenate(hits).mean())


def attack_run(run: RunFolder, experiment: Experiment) -> dict[str, Any]:
    """Return the audit's figures, each averaged over the rounds that have two uploads or more."""
    honest = [name for name in experiment.data if name not in experiment.faulty]
    drawn = random.Random(derive_seed(experiment.config.seed, "audit")).sample(honest, min(MOST_NODES, len(honest)))
    names, senders = [name for name in honest if name in drawn], defaultdict(list)
    for name in names:
        for path in run.node(name).upload(1).parent.glob("[0-9]*.safetensors"):
            senders[int(path.stem)].append(name)
    total = experiment.config.rounds  # which may have been lowered since a later round's uploads were made
    shared = sorted(round for round, present in senders.items() if len(present) > 1 and round <= total)
    examiner, tracker = Examiner(experiment, names), Tracker()
    by_round, by_node = {}, defaultdict(list)
    for place in np.linspace(0, len(shared) - 1, min(MOST_ROUNDS, len(shared))).round():
        round = shared[int(place)]
        examined = {
            name: examiner.examine(name, load_model(run.node(name).upload(round))[1]) for name in senders[round]
        }
        if len(uploads := {name: upload for name, upload in examined.items() if upload}) > 1:
            whole, nodes = _attack(uploads)
            by_round[str(round)] = whole | {"tracking_accuracy": tracker.attack(uploads)}
            for name, figures in nodes.items():
                by_node[name].append(figures)
    peak = {"sia_max": max(figures["sia_accuracy"] for figures in by_round.values())} if by_round else {}
    nodes = {name: _means(by_node[name]) for name in names if name in by_node}
    return _means(by_round.values()) | peak | {"nodes": nodes, "rounds": by_round}
