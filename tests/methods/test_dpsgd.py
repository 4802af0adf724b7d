import os
import signal
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from opacus.accountants import RDPAccountant
from torch import nn

from covey.errors import InputError
from covey.methods.dpsgd.method import epsilon_spent, secret_uniform
from covey.methods.dpsgd.per_record import ONE_BY_ONE
from covey.tasks.base import Task
from covey.tasks.common.batching.steps import batch_of, run_step
from support.batch_kinds import on_kind
from support.federation import Federation
from support.toys import Blobs, same_models


class Odd(nn.Module):
    """Linear layers, and whatever else a test has its forward pass do."""

    def __init__(self, forward):
        super().__init__()
        self.first, self.last, self.spare = nn.Linear(12, 12), nn.Linear(12, 4), nn.Linear(12, 12)
        self.register_buffer("peak", torch.ones(12))
        self.register_buffer("seen", torch.tensor(0))
        self.run = forward

    def forward(self, inputs):
        return self.last(self.run(self, inputs))


def running_peak(net, inputs):
    net.peak.copy_(torch.maximum(net.peak, inputs.abs().amax(0)))
    return net.first(inputs / net.peak)


def peak_in_an_attribute(net, inputs):
    net.top = torch.maximum(getattr(net, "top", torch.ones(12)), inputs.abs().amax(0)) if net.training else net.peak
    return net.first(inputs / net.top)


def peak_in_a_number(net, inputs):
    net.top = max(getattr(net, "top", 1.0), float(inputs.abs().max()))
    return net.first(inputs / net.top)


def replaced_count(net, inputs):
    net.seen = net.seen + (inputs > 0).sum()
    return net.first(inputs)


def in_evaluation(net, inputs):
    if not net.training:
        net.peak.data = inputs[0].clone()
    return net.first(inputs)


def rare_record(net, inputs):
    if inputs.max() > RARE / 2:
        net.peak.data.fill_(inputs.max())
    return net.first(inputs / net.peak)


def into_a_weight(net, inputs):
    net.spare.bias.data += inputs.abs().sum(0)
    return net.first(inputs)


def made_late(net, inputs):
    if not hasattr(net, "centre"):
        net.register_buffer("centre", inputs.mean(0))
    return net.first(inputs - net.centre)


def without_gradient(net, inputs):
    with torch.no_grad():
        return net.first(inputs)


def rare_branch(net, inputs):
    return net.first(inputs) + (net.spare.bias if inputs.max() > RARE / 2 else 0)


class Tokens(nn.Module):
    def forward(self, inputs):
        return (inputs > 1).long()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.inner = nn.Parameter(torch.ones(4)), nn.Linear(12, 4)

    def forward(self, inputs):
        return nn.functional.linear(inputs, self.inner.weight, self.inner.bias) * self.scale


class LastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, batch_first=True)

    def forward(self, inputs):
        return self.lstm(inputs)[0][:, -1]


class Squeezed(nn.Linear):
    def __init__(self):
        super().__init__(12, 4)

    def forward(self, inputs):
        return super().forward(inputs).squeeze()


RARE = 1e4
FORWARDS = {
    "running peak": running_peak,
    "attribute": peak_in_an_attribute,
    "number": peak_in_a_number,
    "replaced count": replaced_count,
    "in evaluation": in_evaluation,
    "rare record": rare_record,
    "into a weight": into_a_weight,
    "made late": made_late,
    "without gradient": without_gradient,
    "rare branch": rare_branch,
    "functional": lambda net, x: nn.functional.linear(x, net.first.weight, net.first.bias),
    "partly functional": lambda net, x: net.first(x) + (x @ net.first.weight),
    "around the hooks": lambda net, x: net.first.forward(x),
    "detached": lambda net, x: x @ net.first.weight.detach(),
    "one call in vain": lambda net, x: net.first(net.first(x).detach()),
    "centred": lambda net, x: net.first(x - x.mean(0)),
    "called twice": lambda net, x: nn.functional.dropout(net.first(net.first(x).relu()), 0.2, net.training),
    "unused output": lambda net, x: (net.spare(x), net.first(x))[1],
}
MODELS = {
    **{name: partial(Odd, forward) for name, forward in FORWARDS.items()},
    "own layer": Scaled,
    "max norm": lambda: nn.Sequential(Tokens(), nn.Embedding(2, 8, max_norm=0.1), nn.Flatten(), nn.Linear(96, 4)),
    "plain": lambda: nn.Sequential(nn.Linear(12, 64), nn.ReLU(inplace=True), nn.Linear(64, 4)),
    "norm": lambda: nn.Sequential(nn.BatchNorm1d(12, affine=False), nn.Linear(12, 4)),
    "recurrent": lambda: nn.Sequential(nn.Unflatten(1, (3, 4)), LastState()),
    "squeezed": Squeezed,
    "dropout": lambda: nn.Sequential(nn.Linear(12, 8), nn.Dropout(0.5), nn.Linear(8, 4)),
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


def assert_a_step_is_the_mean_of_the_clipped_gradients(federation, copies=1):
    """The federation takes every record in one step at rate 1, with noise 0.01 and clip 0.5."""
    site, clipped = federation.site("0"), []
    named = {name: parameter for name, parameter in site.model.named_parameters() if parameter.requires_grad}
    for index in torch.arange(len(site.data.train)):
        loss = run_step(site.task, site.model, batch_of(site.task, site.data.train, index.repeat(copies))).loss
        gradients = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        scale = min(1, 0.5 / torch.cat([gradient.flatten() for gradient in gradients]).norm())
        clipped.append([scale * gradient for gradient in gradients])
    trained = federation.learners["0"].train(1).weights.tensors
    for name, gradients in zip(named, zip(*clipped, strict=True), strict=True):
        step = site.start.tensors[name] - trained[name]
        torch.testing.assert_close(step, torch.stack(gradients).mean(0), atol=7 * 0.005 / len(clipped), rtol=0)


QUIET = {"noise": 0.01, "clip": 0.5}
ONE_STEP = {"batch_size": 64, "epochs": 1, "lr": 1.0}
BEYOND_OPACUS = ["functional", "partly functional", "around the hooks", "one call in vain", "folded", "recurrent"]


@pytest.mark.parametrize("model", ["plain", "own layer", "squeezed", *BEYOND_OPACUS])
def test_a_step_is_the_mean_of_the_clipped_gradients(model):
    federation = private(QUIET, model, **ONE_STEP)
    assert_a_step_is_the_mean_of_the_clipped_gradients(federation, 1 + (model == "squeezed"))
    assert federation.site("0").memory[ONE_BY_ONE] == (model in BEYOND_OPACUS)


@pytest.mark.parametrize("kind", ["DictInputs", "OwnLoss", "Ragged", "Tagging", "Dense", "FrozenBase", "LossAlone"])
def test_neither_padding_nor_a_count_of_tokens_reaches_a_records_gradient(kind):
    assert_a_step_is_the_mean_of_the_clipped_gradients(on_kind(kind, "dpsgd", QUIET, **ONE_STEP))


def test_class_weights_do_not_scale_a_record_by_the_others(monkeypatch):
    weights = torch.tensor([1.0, 1, 1, 9])
    monkeypatch.setattr(Blobs, "loss", lambda _, *pair: nn.functional.cross_entropy(*pair, weights))
    assert_a_step_is_the_mean_of_the_clipped_gradients(private(QUIET, **ONE_STEP))


@pytest.mark.parametrize("rare", [3, -100])
def test_one_record_of_a_weighted_or_ignored_class_is_found_among_many(monkeypatch, rare):
    weights = torch.tensor([1.0, 1, 1, 9])
    monkeypatch.setattr(Blobs, "loss", lambda _, *pair: nn.functional.cross_entropy(*pair, weights))
    federation = private(train=2000, steps=1)
    for name in federation.names:
        federation.site(name).data.train.tensors[1].clamp_(max=2)
    federation.site("0").data.train.tensors[1][1234] = rare
    federation.step()
    assert [federation.site(name).memory[ONE_BY_ONE] for name in federation.names] == [True, False]


def test_a_loss_that_only_compares_records_is_refused(monkeypatch):
    monkeypatch.setattr(Blobs, "loss", lambda _, risks, targets: (risks[:, 0].logcumsumexp(0) - risks[:, 0]).mean())
    with pytest.raises(InputError, match="compares the records"):
        private()


def test_dropout_keeps_the_fast_way():
    assert not private(model="dropout").step().step().site("0").memory[ONE_BY_ONE]


def test_accumulation_makes_one_step_of_several_batches():
    run = ONE_STEP | {"batch_size": 16, "optimiser": {"accumulate": 4}}
    assert_a_step_is_the_mean_of_the_clipped_gradients(private(QUIET, **run))


def test_epsilon_follows_steps_and_accumulation():
    federation, accountant = private(steps=3, optimiser={"accumulate": 2}).step().step(), RDPAccountant()
    accountant.history = [(1.0, 0.5, 2 * 3)]
    assert federation.updates["0"].notes == pytest.approx({"steps": 3, "epsilon": accountant.get_epsilon(1e-5)}, 1e-3)


def test_clipping_and_warm_up_act_on_the_noisy_gradient():
    federation = private({"noise": 100}, steps=1, lr=1.0, optimiser={"clip": 0.5, "warmup": 4})
    assert movement(federation).norm().item() == pytest.approx(0.5 / 4, rel=1e-3)


def test_it_trains_in_bf16_and_refuses_fp16():
    assert private({"clip": 2, "noise": 0.1}, lr=0.3, precision="bf16").run().mean() > 0.7
    with pytest.raises(InputError, match="use bf16"):
        private(precision="fp16")


@pytest.mark.parametrize(
    "parts", [{"method": "dpsgd", "aggregator": "median"}, {"method": "fedmedian", "trainer": "dpsgd"}]
)
def test_it_runs_under_a_median(parts):
    federation = Federation(task=f"{__file__}:Chosen", model="plain", nodes=3, **parts).step()
    median = torch.stack([update.weights.vector() for update in federation.updates.values()]).median(0).values
    assert torch.equal(federation.site("0").weights.vector(), median)
    assert federation.events["0"]["training"]["epsilon"] > 0


class Unreadable:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        raise AssertionError("a training row was read")


@pytest.mark.parametrize("mode", ["gossip", "leader"])
@pytest.mark.parametrize("validation", [0, 16])
def test_under_trust_only_the_noisy_gradients_read_the_training_rows(monkeypatch, mode, validation):
    tables = {"toy": {"validation": validation}}
    federation = Federation(trainer="dpsgd", mode=mode, task=f"{__file__}:Chosen", model="plain", tables=tables)
    monkeypatch.setattr(type(federation.experiment.strategy.trainer), "train", lambda *_: {})
    for name in federation.names:
        site = federation.site(name)
        site.data = replace(site.data, train=Unreadable())
    assert all(len(outcome.used) > 1 for outcome in federation.step().step().outcomes.values())


@pytest.mark.parametrize(
    "parts", [{"method": "dpsgd", "aggregator": "loss-aware"}, {"method": "fedvsr", "trainer": "dpsgd"}]
)
def test_aggregation_by_losses_is_refused(parts):
    with pytest.raises(InputError, match="does not report"):
        Federation(task=f"{__file__}:Chosen", model="plain", **parts)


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


def test_batch_norm_is_refused():
    with pytest.raises(InputError, match="GroupNorm or LayerNorm"):
        private(model="norm")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("detached", "first.weight is used without a gradient"),
        ("without gradient", "first.weight is used without a gradient"),
        ("centred", "depends on the others in the batch"),
        ("made late", "centre is made by a forward pass"),
    ],
)
def test_a_model_whose_records_have_no_gradient_of_their_own_is_refused_before_the_start(model, cause):
    with pytest.raises(InputError, match=cause):
        private(model=model)


@pytest.mark.parametrize("model", ["called twice", "unused output", "own layer"])
def test_a_model_with_its_own_forward_pass_learns_with_no_notice(model):
    federation = private({"clip": 2, "noise": 0.1}, model, lr=0.5).run()
    assert federation.mean() > 0.6 and not federation.experiment.task.notices


def with_one_record(value, model, settings=None):
    """Each step takes every record."""
    federation = private(settings, model, train=8, batch_size=8, epochs=1, lr=1.0)
    federation.site("0").data.train.tensors[0][7] = value
    return federation


def test_a_use_outside_the_layer_that_only_a_rare_record_brings_gets_its_gradient():
    federation = with_one_record(0.0, "rare branch", QUIET).step()
    federation.site("0").data.train.tensors[0][7] = RARE
    federation.site("0").model_with(federation.site("0").start)
    assert_a_step_is_the_mean_of_the_clipped_gradients(federation)


@pytest.mark.parametrize(
    "model", ["running peak", "replaced count", "in evaluation", "rare record", "into a weight", "max norm"]
)
def test_nothing_that_is_sent_moves_but_by_the_clipped_gradient_and_its_noise(model):
    federation = with_one_record(RARE, model, {"clip": 1e-6})
    first = federation.experiment.first.clone()
    for update in federation.run().updates.values():
        torch.testing.assert_close(update.weights.tensors, first.tensors, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model", "value"),
    [*((name, RARE) for name in ("rare record", "running peak", "attribute", "number")), ("plain", torch.nan)],
)
def test_one_record_changes_a_step_by_no_more_than_its_own_clipped_gradient(model, value):
    settings = {"noise": 0.01, "clip": 0.5}
    usual, changed = (movement(with_one_record(each, model, settings)) for each in (0.0, value))
    noise = 0.01 * (2 * len(usual)) ** 0.5
    assert (usual - changed).norm() < (2 + noise) * 0.5 / 8


def test_a_head_that_would_learn_without_noise_is_refused(monkeypatch):
    monkeypatch.setattr(Task, "head", lambda *_: nn.Linear(2, 2))
    with pytest.raises(InputError, match="a head of its own"):
        private()


def test_without_opacus_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus", None)
    with pytest.raises(InputError, match=r"pip install '\.\[opacus\]'"):
        private()
