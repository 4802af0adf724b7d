"""A node whose training gives a value that is not finite goes back to all that it held before."""

import copy
import math

import pytest
import torch
from torch import nn

from covey.methods.fedavg import FedAvg
from covey.node.learning.learner import Learner
from support import toys
from support.federation import Federation


class Stumbling(FedAvg):
    name = "stumbling"

    how: str

    def private(self, task, model, parts):
        return {"own": nn.Linear(4, 1)}

    def loss(self, site, batch):
        outputs = site.model(batch[0])
        loss = site.task.loss(outputs, batch[1]) + 0.01 * site.private["own"](outputs).square().mean()
        return loss * math.nan if self.stumbles(site, "loss") else loss

    def stumbles(self, site, how):
        return (site.name, site.round, self.how) == ("1", 2, how)

    def train(self, site):
        site.tally("rounds", 1)
        notes = super().train(site)
        site.memory["losses"] = [*site.memory.get("losses", []), notes["loss"]]
        if self.stumbles(site, "module"):
            site.private["own"].bias.data.fill_(math.inf)
        if self.stumbles(site, "optimiser"):
            for value in next(iter(site.optimiser.state.values())).values():
                value.fill_(math.inf)
        if self.stumbles(site, "tensor"):
            site.model[1].running_mean.fill_(math.nan)
        return notes | ({"loss": math.nan} if self.stumbles(site, "note") else {})


def stumbling(how, **run):
    tables = {"stumbling": {"how": how, "keep_local": "running_"}}
    run = {"nodes": 3, "lr": 0.01, "epochs": 1, "optimiser": {"name": "adam"}} | run
    return Federation(method=f"{__file__}:Stumbling", task=f"{toys.__file__}:Blobs", tables=tables, **run)


@pytest.mark.parametrize("how", ["loss", "note", "module", "tensor", "optimiser"])
@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
@pytest.mark.parametrize("optimiser", [{"name": "adam"}, {"momentum": 0.9}], ids=["adam", "momentum"])
def test_one_bad_round_costs_a_node_that_round_and_no_more(how, mode, optimiser):
    federation = stumbling(how, mode=mode, optimiser=optimiser)
    federation.step()
    before = copy.deepcopy(federation.adopted["1"].snapshot.private)
    assert set(federation.step().events["0"]["used"]) == {"0", "2"}
    after = federation.adopted["1"].snapshot.private
    for kind in ("tensors", "modules"):
        torch.testing.assert_close(after[kind], before[kind], rtol=0, atol=0)
    torch.testing.assert_close(after["optimiser"]["state"], before["optimiser"]["state"], rtol=0, atol=0)
    assert after["memory"] == before["memory"] | {"tally": {"rounds": 2}}
    events = federation.step().events
    assert set(events["0"]["used"]) == {"0", "1", "2"} and math.isfinite(events["1"]["metrics"]["loss"])
    assert {drop[:2] for drop in federation.drops} == {("1", 2)}


@pytest.mark.parametrize("how", ["loss", "note"])
@pytest.mark.parametrize("mode", ["gossip", "leader"])
@pytest.mark.parametrize("compress", ["int8", "topk:0.2"])
def test_the_residual_outlasts_a_bad_round(how, mode, compress):
    federation = stumbling(how, mode=mode, compress=compress).step()
    compressor = federation.learners["1"].compressor
    owed = compressor.memory["owed"].vector().clone()
    federation.step()
    assert owed.any() and torch.equal(compressor.memory["owed"].vector(), owed)
    federation.step()
    assert compressor.memory["owed"].fault() is None and "1" in federation.outcomes["0"].used


def test_a_healthy_round_takes_only_the_snapshots_that_checkpoints_need(monkeypatch):
    federation, taken, snapshot = stumbling("never", nodes=1), [], Learner.snapshot
    federation.step()
    monkeypatch.setattr(Learner, "snapshot", lambda learner: taken.append(learner) or snapshot(learner))
    federation.step()
    assert len(taken) == 2


def test_a_private_mask_of_infinities_is_no_fault():
    federation = stumbling("never")
    federation.site("0").private.register_buffer("mask", torch.tensor([0, -math.inf]))
    assert "0" in federation.step().outcomes["0"].used
