"""FLamby's Fed-Heart-Disease and Fed-TCGA-BRCA (Ogier du Terrail et al., 2022), as a user's own tasks.

`--data` is the folder of the data set. Node i is FLamby's centre i, and has no validation rows.
"""

import csv
import math
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from covey.tasks.base import Parts, Task

Rows = tuple[Tensor, Tensor]
"""Inputs and targets."""

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
CHEST_PAIN, RESTING_ECG = 2, 6
SPLIT_SEED, TRAIN_SHARE = 43, 0.66


def _parts(train: Rows, test: Rows) -> Parts:
    return Parts(TensorDataset(*train), TensorDataset(*(column[:0] for column in train)), TensorDataset(*test))


def _test_rows(ill: Tensor) -> Tensor:
    """Mark the rows that scikit-learn's `train_test_split` holds out, stratified if each class has over two rows."""
    random, train_size = np.random.RandomState(SPLIT_SEED), math.floor(TRAIN_SHARE * len(ill))
    classes = [np.flatnonzero(ill == label) for label in (False, True)]
    if min(map(len, classes)) > 2:
        sizes = (round(len(rows) * train_size / len(ill)) for rows in classes)
        held_out = np.concatenate([random.permutation(rows)[size:] for rows, size in zip(classes, sizes, strict=True)])
    else:
        held_out = random.permutation(len(ill))[: len(ill) - train_size]
    return torch.isin(torch.arange(len(ill)), torch.from_numpy(held_out))


def _read_hospital(folder: Path, hospital: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the complete rows' features, labels and test marks. Columns 11 to 13 are mostly empty, and are dropped."""
    table = np.genfromtxt(folder / f"processed.{hospital}.data", np.float32, delimiter=",", usecols=[*range(10), 13])
    rows = torch.from_numpy(table[~np.isnan(table).any(1)])
    numbers = rows[:, [column for column in range(10) if column not in (CHEST_PAIN, RESTING_ECG)]]
    indicators = rows[:, [CHEST_PAIN]] == torch.tensor([2, 3, 4]), rows[:, [RESTING_ECG]] == torch.tensor([1, 2])
    ill = rows[:, -1] > 0
    return torch.cat([numbers, *indicators], 1), ill.float()[:, None], _test_rows(ill)


class Heart(Task):
    """Logistic regression for heart disease, at four hospitals."""

    sites = len(HOSPITALS)

    @staticmethod
    def rows(folder: Path, site: int | None) -> tuple[Rows, Rows]:
        """Return the training and test rows of one site or of all, standardised by those training rows."""
        tables = (_read_hospital(folder, hospital) for hospital in (HOSPITALS if site is None else [HOSPITALS[site]]))
        inputs, targets, is_test = map(torch.cat, zip(*tables, strict=True))
        inputs = (inputs - inputs[~is_test].mean(0)) / (inputs[~is_test].std(0) + 1e-9)
        return (inputs[~is_test], targets[~is_test]), (inputs[is_test], targets[is_test])

    @staticmethod
    def headline(outputs: Tensor, targets: Tensor) -> float:
        """Return the accuracy."""
        return float(((outputs > 0) == targets).float().mean())

    def data(self, node: str) -> Parts:
        return _parts(*self.rows(Path(self.setup.data), int(node)))

    def model(self) -> nn.Module:
        return nn.Linear(13, 1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(outputs, targets)

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        return {"accuracy": self.headline(outputs, targets)}


def _read_by_patient(path: Path) -> dict[str, list[str]]:
    with path.open(newline="") as file:
        return {patient: cells for patient, *cells in list(csv.reader(file))[1:]}


class TcgaBrca(Task):
    """A linear Cox model of survival with breast cancer, in six regions. A target is an event flag and its time."""

    sites = 6
    higher_is_better: ClassVar[dict[str, bool]] = {"c_index": True}

    @staticmethod
    def rows(folder: Path, site: int | None) -> tuple[Rows, Rows]:
        """Return the training and test rows of one site or of all. FLamby does not standardise them."""
        patients, folds = _read_by_patient(folder / "brca.csv"), _read_by_patient(folder / "train_test_split.csv")

        def part(name: str) -> Rows:
            fold = name if site is None else f"{name}_{site}"
            chosen = [cells for patient, cells in patients.items() if fold in folds.get(patient, ())]
            table = torch.from_numpy(np.array(chosen, np.float32))
            return table[:, :-2], table[:, -2:]

        return part("train"), part("test")

    @staticmethod
    def headline(outputs: Tensor, targets: Tensor) -> float:
        """Return Harrell's C-index: how often, of two patients, the one known to die first has the higher risk."""
        died, times = targets[:, :1].bool(), targets[:, 1:]
        dies_first = died & ((times < times.T) | ((times == times.T) & ~died.T))
        return float(((outputs - outputs.T).sign()[dies_first].mean() + 1) / 2)

    def data(self, node: str) -> Parts:
        return _parts(*self.rows(Path(self.setup.data), int(node)))

    def model(self) -> nn.Module:
        return nn.Linear(39, 1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return Cox's negative partial log-likelihood, where those at risk are taken from the batch."""
        order = targets[:, 1].argsort(descending=True, stable=True)
        risks = outputs[order, 0]
        return ((risks.logcumsumexp(0) - risks) * targets[order, 0]).mean()

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        return {"c_index": self.headline(outputs, targets)}
