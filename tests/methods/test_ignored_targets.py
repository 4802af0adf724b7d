"""A batch whose targets are all ignored has a loss of NaN, which is no divergence."""

import math

import pytest
import torch
from torch import nn

from support.federation import Federation
from support.toys import CLASSES, FEATURES, Blobs


class Sparse(Blobs):
    name = "toy"

    def draw(self, count, index, generator):
        inputs, labels = super().draw(count, index, generator)
        return inputs, labels.masked_fill(torch.arange(count) % 2 == 0, -100)

    def model(self):
        return nn.Sequential(nn.Linear(FEATURES, CLASSES))


class Poisoned(Sparse):
    name = "toy"

    def draw(self, count, index, generator):
        inputs, labels = super().draw(count, index, generator)
        inputs[1] = math.nan
        return inputs, labels


def federation(task, **settings):
    return Federation(task=f"{__file__}:{task}", nodes=2, rounds=2, batch_size=2, **settings).run()


@pytest.mark.parametrize("settings", [{}, {"method": "fedprox"}, {"optimiser": {"accumulate": 8}, "lr": 0.5}])
def test_the_update_counts_and_its_loss_is_that_of_the_other_batches(settings):
    run = federation("Sparse", **settings)
    assert not run.drops and 0 < run.updates["0"].notes["loss"] < math.log(CLASSES)


@pytest.mark.parametrize("accumulate", [1, 8])
def test_a_loss_of_nan_that_reaches_the_weights_still_drops_the_update(accumulate):
    run = federation("Poisoned", method="fedavg", optimiser={"accumulate": accumulate})
    assert {(drop.sender, drop.round) for drop in run.drops} == {(name, round) for name in "01" for round in (1, 2)}
