"""A task that trains with a loop of its own."""

import math

import pytest
import torch
from torch import nn

from covey import activity
from covey.errors import InputError
from covey.methods.fedavg import FedAvg
from covey.settings import SettingError
from support import loop_tasks
from support.loop_tasks import OwnLoop, Plain, flat


def federation(task, **settings):
    return loop_tasks.federation(task, __file__, **settings)


def training_notes(task, **settings):
    return federation(task, **settings).step().updates["0"].notes


class Usual(loop_tasks.Noisy):
    pass


class Same(OwnLoop):
    pass


class WithClosure(Usual):
    def train_round(self, training):
        for inputs, targets in training.batches:

            def closure(inputs=inputs, targets=targets):
                training.optimiser.zero_grad()
                self.loss(training.model(inputs), targets).backward()

            training.optimiser.step(closure)


class Scaled(Usual):
    def train_round(self, training):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for inputs, targets in training.batches:
            training.optimiser.zero_grad()
            scaler.scale(self.loss(training.model(inputs), targets)).backward()
            scaler.step(training.optimiser)
            scaler.update()


class ScaledAndFused(Scaled):
    def optimiser(self, parameters, lr):
        return torch.optim.SGD(parameters, lr, fused=True)


class Halved(FedAvg):
    def adjust_gradients(self, site):
        for parameter in site.model.parameters():
            parameter.grad.mul_(0.5).add_(0.01)


@pytest.mark.parametrize("task", ["Same", "WithClosure", "Scaled", "ScaledAndFused"])
def test_clipping_warm_up_and_a_trainers_gradients_reach_the_loop(task):
    settings = {"method": f"{__file__}:Halved", "steps": 4, "optimiser": {"clip": 1, "warmup": 6}}
    own = federation(task, **settings).step().restart().run()
    torch.testing.assert_close(flat(own), flat(federation("Usual", **settings).run()), rtol=1e-4, atol=1e-5)
    assert own.updates["0"].notes == {"steps": 4}


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "trust"},
        {"method": "fedprox", "tables": {"fedprox": {"mu": 1}}},
        {"method": "scaffold"},
        {"method": "fedmedian"},
        {"method": "fedyogi"},
        {"method": "fedavg", "filter": "krum", "aggregator": "median"},
        {"method": "fedavg", "attack": "flip:0.25"},
    ],
    ids=lambda settings: " ".join(str(value) for value in settings.values()),
)
def test_it_combines_with_other_parts_as_the_built_in_loop_does(settings):
    own, usual = (federation(task, nodes=4, rounds=2, steps=3, **settings).run() for task in ("Same", "Usual"))
    torch.testing.assert_close(flat(own), flat(usual), rtol=1e-4, atol=1e-5)


class Scheduled(Plain):
    def train_round(self, training):
        scheduler = torch.optim.lr_scheduler.LambdaLR(training.optimiser, lambda step: 1 / (step + 1))
        training.memory["lengths"] = [len(training.batches), sum(1 for _ in training.batches)]
        for _ in range(2):
            training.memory.setdefault("rates", []).append(training.optimiser.param_groups[0]["lr"])
            self.loss(training.model(training.samples[:][0]), training.samples[:][1]).backward()
            training.optimiser.step()
            scheduler.step()
        return {"loss": torch.tensor(0.5, requires_grad=True)}


def test_a_scheduler_starts_each_round_from_the_runs_rate():
    run = federation("Scheduled", lr=0.4, optimiser={"schedule": "step", "step_rounds": 1}).step().restart().step()
    assert run.site("0").memory["train_round"]["rates"] == pytest.approx([0.4, 0.2, 0.2, 0.1])
    assert run.updates["0"].notes == {"steps": 2, "loss": 0.5}


class ScheduledWithNorm(Scheduled):
    def model(self):
        return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))


@pytest.mark.parametrize(
    ("task", "settings", "length"),
    [("Scheduled", {"epochs": 2}, 16), ("ScheduledWithNorm", {"epochs": 2}, 14), ("Scheduled", {"steps": 11}, 11)],
)
def test_the_batches_know_their_number_and_show_progress(task, settings, length):
    run, before = federation(task, batch_size=3, **settings), activity.steps
    assert run.step().site("0").memory["train_round"]["lengths"] == [length, length]
    assert activity.steps >= before + length


class OwnOptimiser(Plain):
    def train_round(self, training):
        optimiser = torch.optim.SGD(training.model.parameters(), 0.01)
        inputs, targets = training.samples.tensors
        self.loss(training.model(inputs), targets).backward()
        optimiser.step()


class ClosedForm(Plain):
    def train_round(self, training):
        training.model.weight.data.fill_(1)


def test_steps_of_another_optimiser_are_counted_and_a_loop_without_any_is_not_called_idle():
    assert training_notes("OwnOptimiser") == {"steps": 1}
    assert training_notes("ClosedForm") == {}


class Penalised(FedAvg):
    def loss(self, site, batch):
        return 2 * super().loss(site, batch)


class OtherCriterion(FedAvg):
    def criterion(self, site):
        return nn.functional.l1_loss


@pytest.mark.parametrize(
    ("task", "settings", "key"),
    [
        ("Same", {"method": f"{__file__}:Penalised"}, "trainer"),
        ("Same", {"method": f"{__file__}:OtherCriterion"}, "trainer"),
        ("Same", {"precision": "bf16"}, "precision"),
        ("Same", {"optimiser": {"accumulate": 2}}, "optimiser.accumulate"),
        ("OwnOptimiser", {"steps": 2}, "steps"),
        ("OwnOptimiser", {"optimiser": {"clip": 1}}, "optimiser.clip"),
        ("ClosedForm", {"method": f"{__file__}:Halved"}, "trainer"),
    ],
)
def test_what_cannot_reach_the_loop_is_refused(task, settings, key):
    with pytest.raises(SettingError, match=f"{task}.train_round") as refusal:
        training_notes(task, **settings)
    assert refusal.value.key == key


@pytest.mark.parametrize("value", [math.pi, {"loss": "low"}, {"loss": torch.ones(2)}, {1: 2}], ids=str)
def test_a_wrong_return_value_names_the_hook(monkeypatch, value):
    run = federation("ClosedForm")
    monkeypatch.setattr(type(run.site("0").task), "train_round", lambda *_: value)
    with pytest.raises(InputError, match=r"ClosedForm\.train_round returned"):
        run.step()
