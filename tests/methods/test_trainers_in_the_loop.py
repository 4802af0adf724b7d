"""The built-in trainers under the loop's settings, and with checkpoints within a round."""

import pytest
import torch

from covey.errors import InputError
from covey.methods.scaffold import VARIATE
from covey.node.learning.partial_round import PartialRound
from support.batch_kinds import on_kind
from support.footage import video_federation
from support.toys import same_models, toy

SETTINGS = {
    "fedprox": {"mu": 0.5},
    "scaffold": {},
    "fedalign": {},
    "fedsr": {},
    "fedvsr": {"wavelet_weight": 0},
    "fedarks": {"rk": False},
    "finp": {"penalty_every": 2, "beta": 0.2},
}


class Crash(Exception):
    pass


def save_after_each_step(federation, folder, crash_at=None):
    """Return the list of the step counts at which node 0 looks at the clock."""
    learner, seen = federation.learners["0"], []

    def clock():
        seen.append(learner.site.progress.steps)
        if seen[-1] == crash_at:
            raise Crash
        return 1000.0 * seen[-1]

    learner.partial_round = PartialRound(folder, 1, clock=clock)
    return seen


def resumed_in_round_two(build, folder):
    """Node 0 crashes in its fourth step of eight, and so has three behind it when it starts again."""
    crashing, resumed = build().step(), build().step()
    for name, learner in resumed.learners.items():  # a private round does not repeat
        learner.restore(crashing.learners[name].snapshot())
    resumed.restart()
    save_after_each_step(crashing, folder, crash_at=8 + 4)
    with pytest.raises(Crash):
        crashing.step()
    seen = save_after_each_step(resumed, folder)
    resumed.step()
    assert 8 + 4 in seen and 8 + 2 not in seen
    return resumed


@pytest.mark.parametrize("name", SETTINGS)
def test_a_crash_within_a_round_changes_no_bit(tmp_path, name):
    def build():
        return toy(name, SETTINGS[name], nodes=2, rounds=3, optimiser={"warmup": 14})

    assert same_models(resumed_in_round_two(build, tmp_path).run(), build().run())


def test_dpsgd_goes_on_within_a_round_and_pays_for_the_steps_that_it_has_left(tmp_path):
    resumed = resumed_in_round_two(lambda: toy("dpsgd", task="Line", nodes=2), tmp_path)
    assert resumed.site("0").progress.steps == 16
    assert resumed.site("0").tally("dpsgd 1.0 0.25", 0) == {"dpsgd 1.0 0.25": 16 + 5}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", SETTINGS)
def test_each_learns_under_all_the_loops_settings_at_once(name, precision):
    run = {"steps": 5, "precision": precision, "optimiser": {"accumulate": 2, "clip": 5, "warmup": 3}}
    federation = toy(name, SETTINGS[name], nodes=2, rounds=3, lr=0.2, **run).run()
    assert federation.mean() > 0.7 and federation.updates["0"].notes["steps"] == 5


@pytest.mark.parametrize("wavelet", ["haar", "db2"])
def test_the_wavelet_loss_keeps_its_value_under_autocast(tmp_path, wavelet):
    runs = (video_federation(tmp_path, "fedvsr", {"wavelet": wavelet}, precision=each) for each in ("fp32", "bf16"))
    full, half = (run.step().updates["0"].notes["loss"] for run in runs)
    assert half == pytest.approx(full, rel=0.05)


def test_scaffolds_variate_is_the_mean_gradient_under_warm_up():
    """The rate is so low that the gradient stays the same through the round."""
    run = {"task": "Line", "nodes": 2, "batch_size": 64, "steps": 3, "lr": 1e-3}
    steady, warming = (toy("scaffold", optimiser={"warmup": steps}, **run).step() for steps in (0, 8))
    variates = (federation.site("0").start.tensors[VARIATE + "weight"] for federation in (warming, steady))
    torch.testing.assert_close(*variates, atol=0.01, rtol=0)


def test_finps_offsets_are_the_same_under_warm_up():
    run = {"nodes": 2, "batch_size": 64, "steps": 3, "lr": 3e-3, "options": {"skew": 0.5}}
    settings = {"average": False, "beta": 0}
    steady, warming = (toy("finp", settings, optimiser={"warmup": steps}, **run).step() for steps in (0, 8))
    offsets = [federation.site("0").memory["offsets"]["3.weight"] for federation in (warming, steady)]
    assert (offsets[0] - offsets[1]).norm() < 0.05 * offsets[1].norm()


def test_finps_drift_is_refused_under_an_outer_optimiser():
    with pytest.raises(InputError, match=r"finp\.drift=0"):
        toy("finp", outer="momentum")
    assert toy("finp", {"drift": 0}, outer="momentum").run().mean() > 0.7


@pytest.mark.parametrize("name", ["fedalign", "fedsr"])
def test_a_penalty_reaches_the_adapters_of_a_frozen_base(name):
    assert not same_models(*(on_kind("FrozenBase", name, {"mu": mu}, rounds=3).run() for mu in (0, 0.5)))


@pytest.mark.parametrize("kind", ["DictInputs", "OwnLoss", "TupleOutputs", "Tagging", "OneLogit", "Dense"])
@pytest.mark.parametrize("setting", [{"beta": 0.5}, {"balance": True}])
def test_finps_penalty_and_balance_each_reach_the_loss(kind, setting):
    off = {"beta": 0, "balance": False, "penalty_every": 1}
    assert not same_models(*(on_kind(kind, "finp", off | each, nodes=2).run() for each in ({}, setting)))


def test_loss_aware_aggregation_refuses_training_that_reports_no_loss(monkeypatch):
    federation = on_kind("OwnLoop", "fedavg", aggregator="loss-aware")
    assert len(federation.step().outcomes["0"].used) == 3
    kind = type(federation.experiment.task)
    train = kind.train_round
    monkeypatch.setattr(kind, "train_round", lambda *given: train(*given) and None)
    with pytest.raises(InputError, match="report a `loss`"):
        federation.step()
