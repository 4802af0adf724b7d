"""The training loop's settings: steps, accumulation, clipping, warm-up and precision."""

import copy
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from covey.methods.common.optimisers import PlainSgd
from covey.methods.common.training import round_batches
from covey.methods.common.training.loop import fit
from covey.methods.common.training.stepping import summed_rates
from covey.methods.fedavg import FedAvg
from covey.settings import SettingError
from support.loop_tasks import SAMPLES, Noisy, Plain, federation, flat


def loaded_in_training(run):
    samples = run.site("0").data.train
    samples.loaded.clear()
    run.step()
    return list(samples.loaded)


def notes(run):
    return run.updates["0"].notes


@pytest.mark.parametrize("task", ["Noisy", "Loaded"])
def test_rounds_of_steps_go_through_the_data_and_load_each_batch_once(task):
    run = federation(task, steps=2, rounds=6)
    rounds = [loaded_in_training(run) for _ in range(6)]
    assert notes(run)["steps"] == 2
    first, second = sum(rounds[:3], []), sum(rounds[3:], [])  # noqa: RUF017
    assert sorted(first) == sorted(second) == list(range(SAMPLES))
    assert first != second


@pytest.mark.parametrize("task", ["Noisy", "Loaded", "Endless", "Cycling"])
def test_a_restart_changes_no_bit_of_a_run_of_steps(task):
    settings = {"steps": 4, "precision": "fp16", "optimiser": {"name": "adam", "warmup": 9, "accumulate": 2}}
    restarted = federation(task, **settings).step().restart().step().step().restart().run()
    assert torch.equal(flat(restarted), flat(federation(task, **settings).run()))


def test_a_restart_loads_a_bounded_number_of_endless_batches(monkeypatch):
    monkeypatch.setattr(round_batches, "LONGEST_EPOCH", 5)
    run = federation("Endless", steps=SAMPLES + 2).step().restart()
    assert len(loaded_in_training(run)) == 4 * (2 + SAMPLES + 2)


def test_endless_batches_in_a_fixed_order_are_never_begun_again(monkeypatch):
    monkeypatch.setattr(round_batches, "LONGEST_EPOCH", 5)
    run = federation("Cycling", steps=SAMPLES + 2)
    assert loaded_in_training(run) == [row % (SAMPLES - 1) for row in range(4 * (SAMPLES + 2))]


class NoBatches(Plain):
    def batches(self, samples, size, generator):
        return []


def test_steps_end_when_the_task_has_no_batches():
    site = federation("Plain", steps=3).site("0")
    empty = NoBatches(site.task.setup, site.task.options)
    assert FedAvg().train(replace(site, task=empty)) == {"steps": 0}


class Poisoned(Noisy):
    def data(self, node):
        parts = super().data(node)
        parts.train.targets[5] = math.nan
        return parts


def test_a_round_that_is_undone_does_not_meet_the_same_batch_again():
    run = federation("Poisoned", __file__, steps=2)
    assert sum(math.isnan(notes(run.step())["loss"]) for _ in range(3)) == 1


@pytest.mark.parametrize("length", [{"epochs": 2}, {"steps": 3}])
def test_accumulated_batches_train_as_one_large_batch(length):
    accumulated = federation("Plain", batch_size=4, optimiser={"accumulate": 4}, **length).run()
    large = federation("Plain", batch_size=16, **length).run()  # an epoch ends with 4 + 2 samples
    torch.testing.assert_close(flat(accumulated), flat(large), rtol=1e-5, atol=1e-6)
    assert notes(accumulated) == pytest.approx(notes(large), rel=1e-4)


def test_a_clipped_step_is_as_long_as_the_rate_times_the_limit():
    run = federation("Plain", steps=1, optimiser={"clip": 0.01})
    before = flat(run)
    assert float((flat(run.step()) - before).norm()) == pytest.approx(0.05 * 0.01, rel=1e-3)
    unreached = federation("Plain", steps=1, optimiser={"clip": 1e6}).step()
    assert torch.equal(flat(unreached), flat(federation("Plain", steps=1).step()))


class Sparse(Plain):
    def model(self):
        return nn.Embedding(2, 1, sparse=True)

    def tensors(self, node):
        return torch.arange(SAMPLES) % 2, torch.full((SAMPLES, 1), 9.0)


def test_sparse_gradients_are_clipped():
    run = federation("Sparse", __file__, steps=1, optimiser={"clip": 1})
    before = flat(run)
    assert float((flat(run.step()) - before).norm()) == pytest.approx(0.05, rel=1e-3)


class TwoRates(Plain):
    def optimiser(self, parameters, lr):
        return torch.optim.SGD([{"params": parameters[:1]}, {"params": parameters[1:], "lr": lr / 10}], lr)


class Recording(FedAvg):
    def adjust_gradients(self, site):
        site.memory.setdefault("rates", []).append([group["lr"] for group in site.optimiser.param_groups])
        site.memory["gradient"] = site.model.weight.grad.clone()


def test_the_rate_warms_up_across_rounds_and_restarts_under_the_schedule():
    optimiser = {"warmup": 4, "schedule": "step", "step_rounds": 1}
    run = federation("TwoRates", __file__, method=f"{__file__}:Recording", steps=3, lr=0.1, optimiser=optimiser)
    site = run.step().restart().step().site("0")
    expected = [0.025, 0.05, 0.075, 0.05, 0.05, 0.05]
    assert site.memory["rates"] == [pytest.approx([rate, rate / 10]) for rate in expected]
    assert list(summed_rates(site).values()) == pytest.approx([0.15, 0.015])


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_autocast_lowers_the_outputs_and_leaves_the_weights_and_gradients(precision, dtype):
    low, full = (
        federation("Plain", method=f"{__file__}:Recording", steps=3, **more) for more in ({"precision": precision}, {})
    )
    model, seen = low.site("0").model, set()
    model.register_forward_hook(lambda layer, _, outputs: seen.add((layer.training, outputs.dtype)))
    low.step()
    assert seen == {(True, dtype), (False, torch.float32)}
    assert model.weight.dtype == torch.float32
    assert notes(low)["steps"] == len(low.site("0").memory["rates"]) == 3
    assert 0.1 < low.site("0").memory["gradient"].norm() / full.step().site("0").memory["gradient"].norm() < 10


class Steep(Plain):
    def loss(self, outputs, targets):
        return 100 * super().loss(outputs, targets)


def test_an_overflow_under_fp16_costs_no_step_and_is_no_divergence():
    run = federation("Steep", __file__, steps=2, lr=1e-4, precision="fp16").step()
    assert notes(run)["steps"] == 2
    assert run.outcomes["0"].used == {"0": 1}
    assert run.restart().site("0").progress.scaler["scale"] < 2**10


def test_a_loss_that_is_never_finite_under_fp16_ends_the_round_and_is_reported():
    site = federation("Plain", steps=2, precision="fp16").site("0")
    result = fit(site, lambda batch: site.model(batch[0]).sum() * math.inf)
    assert result["steps"] == 0
    assert not math.isfinite(result["loss"])


def test_fp16_is_refused_for_weights_that_are_already_in_fp16():
    site = federation("Plain", precision="fp16").site("0")
    with pytest.raises(SettingError, match="float32"):
        FedAvg().train(replace(site, model=nn.Linear(3, 1).half()))


def test_under_batch_norm_only_a_batch_that_is_one_sample_throughout_is_skipped():
    site = federation("Noisy", epochs=1).site("0")
    task, seen = copy.copy(site.task), []
    graph = {"nodes": torch.randn(1, 5, 3), "labels": torch.randn(5, 1)}
    task.batches = lambda *_: [graph, {"nodes": torch.randn(1, 1, 3), "labels": torch.randn(1, 1)}]

    def loss(batch):
        seen.append(batch)
        return task.loss(site.model(batch["nodes"][0]), batch["labels"])

    assert fit(replace(site, task=task), loss)["steps"] == 1
    assert seen[0] is graph


def test_under_batch_norm_a_left_over_sample_is_skipped_in_a_batch_of_any_form():
    site = federation("Noisy", epochs=1, batch_size=SAMPLES - 1).site("0")
    task = copy.copy(site.task)
    task.batches = lambda *_: [([torch.randn(7, 3)] * rows, torch.randn(rows)) for rows in (SAMPLES - 1, 1)]

    def loss(batch):
        return site.model(torch.stack([sequence.mean(0) for sequence in batch[0]])).mean()

    assert fit(replace(site, task=task), loss)["steps"] == 1


def test_under_batch_norm_a_batch_that_shows_no_tensors_is_trained_on():
    site = federation("Noisy", epochs=1).site("0")
    task = copy.copy(site.task)
    task.batches = lambda *_: [object(), object()]
    assert fit(replace(site, task=task), lambda batch: site.model(torch.randn(4, 3)).mean())["steps"] == 2


class OwnTraining(FedAvg):
    def train(self, site):
        return {"steps": site.loop.steps}


def test_settings_that_no_training_reads_are_found():
    settings = {"steps": 2, "precision": "bf16", "optimiser": {"clip": 1, "warmup": 3, "accumulate": 2}}
    assert federation("Plain", **settings).step().site("0").loop.unread() == []
    site = federation("Plain", **settings).site("0")
    OwnTraining().train(site)
    assert site.loop.unread() == ["optimiser.accumulate", "optimiser.clip", "optimiser.warmup", "precision"]


def test_plain_sgd_does_what_torchs_does():
    def trained(kind):
        weight = nn.Parameter(torch.tensor([1.0, -2.0]))
        optimiser = kind([weight], 0.1)
        optimiser.load_state_dict(optimiser.state_dict())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=5)  # which adds momentum

        def closure():
            optimiser.zero_grad()
            (loss := weight.square().sum()).backward()
            return loss

        return [(optimiser.step(closure).item(), scheduler.step()) for _ in range(4)]

    assert trained(PlainSgd) == trained(torch.optim.SGD)


def test_a_checkpoint_of_format_1_has_no_optimiser_state_or_progress_and_is_restored():
    run = federation("Noisy").step()
    snapshot = run.learners["0"].snapshot()
    private = {key: value for key, value in snapshot.private.items() if key != "progress"} | {"optimiser": {}}
    run.restart().learners["0"].restore(replace(snapshot, private=private))
    assert torch.equal(flat(run.run()), flat(federation("Noisy").run()))


@pytest.mark.slow
def test_plain_sgd_does_not_import_the_compiler():
    program = (
        "import sys, torch\n"
        "from covey.methods.common.optimisers import PlainSgd\n"
        "optimiser = PlainSgd([weight := torch.nn.Parameter(torch.ones(1))], 0.1)\n"
        "weight.sum().backward(); optimiser.step(); optimiser.zero_grad()\n"
        "optimiser.load_state_dict(optimiser.state_dict())\n"
        "sys.exit('torch._dynamo' in sys.modules)\n"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
