import os
import signal
import sys

import pytest
import torch
from opacus.accountants import RDPAccountant
from torch import nn

from covey.errors import InputError
from covey.methods.dpsgd import epsilon_spent, secret_uniform
from covey.tasks.base import Task
from support.federation import Federation
from support.toys import Blobs, same_models

MODELS = {
    "plain": lambda: nn.Sequential(nn.Linear(12, 64), nn.ReLU(inplace=True), nn.Linear(64, 4)),
    "norm": lambda: nn.Sequential(nn.BatchNorm1d(12, affine=False), nn.Linear(12, 4)),
    "folded": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 6)), nn.Flatten(0, 1), nn.Linear(6, 2), nn.Unflatten(0, (-1, 2)), nn.Flatten()
    ),
}


class Chosen(Blobs):
    name = "toy"

    def model(self):
        return MODELS[self.setup.model]()


def private(settings=None, model="plain", train=64, **run):
    tables = {"dpsgd": settings or {}, "toy": {"train": train}}
    run = {"nodes": 2, "rounds": 3, "batch_size": 16} | run
    return Federation(method="dpsgd", task=f"{__file__}:Chosen", model=model, tables=tables, **run)


def movement(federation):
    return federation.learners["0"].train(1).weights.vector() - federation.experiment.first.vector()


def test_label_flipping_is_refused_and_not_silently_left_out():
    with pytest.raises(InputError, match="cannot be flipped"):
        private(attack="flip:0.5").step()


def test_it_learns_and_reports_no_loss():
    federation = private({"clip": 2}, lr=0.3).run()
    assert federation.mean() > 0.7 and set(federation.updates["0"].notes) == {"steps", "epsilon"}


def test_the_noise_does_not_follow_from_the_seed():
    assert not same_models(private().step(), private().step())
    uniform = secret_uniform(100_000)
    assert 0 < uniform.min() < uniform.max() < 1 and uniform.mean().item() == pytest.approx(0.5, abs=0.01)


def test_a_step_is_the_mean_of_the_clipped_gradients():
    federation = private({"noise": 0.01, "clip": 0.5}, batch_size=64, epochs=1, lr=1.0)
    site, clipped = federation.site("0"), []
    named = dict(site.model.named_parameters())
    for row, target in zip(*site.data.train.tensors, strict=True):
        gradients = torch.autograd.grad(site.task.loss(site.model(row[None]), target[None]), list(named.values()))
        scale = min(1, 0.5 / nn.utils.parameters_to_vector(gradients).norm())
        clipped.append([scale * gradient for gradient in gradients])
    trained = federation.learners["0"].train(1).weights.tensors
    for name, gradients in zip(named, zip(*clipped, strict=True), strict=True):
        step = site.start.tensors[name] - trained[name]
        torch.testing.assert_close(step, torch.stack(gradients).mean(0), atol=6e-4, rtol=0)


def test_every_step_gets_its_noise_even_when_no_record_is_drawn():
    federation = private({"noise": 100, "clip": 1e-3}, batch_size=1, epochs=2, train=8, lr=0.1)
    assert movement(federation).std().item() == pytest.approx(0.1 * 100 * 1e-3 * 16**0.5, rel=0.12)


def test_epsilon_is_opacuss_over_all_rounds_restarts_and_repeats():
    federation, accountant = private().step().step().restart().step(), RDPAccountant()
    accountant.history = [(1.0, 0.25, 3 * 8)]
    spent = federation.updates["0"].notes["epsilon"]
    assert spent == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3)
    assert federation.learners["0"].train(3).notes["epsilon"] > spent


def test_more_noise_later_does_not_forgive_what_was_spent():
    before = {"dpsgd 1.0 0.25": 24}
    assert epsilon_spent(before | {"dpsgd 9.0 0.25": 1}, 1e-5) > epsilon_spent(before, 1e-5) > epsilon_spent({}, 1e-5)


def test_rounds_lost_in_a_crash_stay_paid_for(workplace):
    launcher = workplace.toy(
        "--method dpsgd --nodes 2 --rounds 100000 --set toy.model=plain --set checkpoint.every=600"
    )
    workplace.until(0, lambda event: event["round"] >= 3)
    for pid in [workplace.pid(node) for node in range(2)]:
        os.kill(pid, signal.SIGKILL)
    launcher.wait(1)
    before = workplace.events(0)
    workplace.start("resume run")
    workplace.until(0, lambda _: len(workplace.events(0)) > len(before))
    again = workplace.events(0)[len(before)]
    assert again["round"] <= before[-1]["round"]
    assert again["training"]["epsilon"] > before[-1]["training"]["epsilon"]


@pytest.mark.parametrize(("model", "fix"), [("norm", "GroupNorm or LayerNorm"), ("folded", "along the first axis")])
def test_a_model_that_would_void_the_guarantee_is_refused(model, fix):
    with pytest.raises(InputError, match=fix):
        private(model=model)


def test_a_head_that_would_learn_without_noise_is_refused(monkeypatch):
    monkeypatch.setattr(Task, "head", lambda *_: nn.Linear(2, 2))
    with pytest.raises(InputError, match="a head of its own"):
        private()


def test_without_opacus_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus", None)
    with pytest.raises(InputError, match=r"pip install '\.\[opacus\]'"):
        private()
