"""Checkpoints within a round. The clock is the count of optimiser steps, so that one is due after each."""

import os
import signal
from itertools import product

import pytest
import torch
from torch import nn

from covey.methods.base import minimise
from covey.methods.common.training.loop import fit
from covey.methods.fedavg import FedAvg
from covey.node.learning.partial_round import FILE_NAME, PartialRound
from covey.node.storage.state_files import read_state
from support import loop_tasks
from support.loop_tasks import Noisy, flat
from support.processes import is_gone, wait_for


class Crash(BaseException):
    pass


class Headed(Noisy):
    class Head(nn.Linear):
        def forward(self, outputs, targets):
            return nn.functional.mse_loss(super().forward(outputs).float(), targets)

    def head(self, model, parts):
        return self.Head(1, 1)


class OwnLoop(Noisy):
    def train_round(self, training):
        scheduler = torch.optim.lr_scheduler.StepLR(training.optimiser, 2, 0.8)
        memory = training.memory
        memory["loss"] = 0.0
        for inputs, targets in training.batches.resumable(scheduler):
            training.optimiser.zero_grad()
            (loss := self.loss(training.model(inputs), targets)).backward()
            training.optimiser.step()
            scheduler.step()
            memory["loss"] += loss.item()
        return memory


class Remembering(FedAvg):
    def adjust_gradients(self, site):
        gradient = site.model[0].weight.grad
        site.memory["sum"] = site.memory.get("sum", 0) + gradient
        gradient.add_(site.memory["sum"], alpha=0.01)


class Twice(FedAvg):
    def train(self, site):
        first = minimise(self, site, resumable=True)
        return minimise(self, site, resumable=True) | {"first": first["loss"]}


class Counting(FedAvg):
    """Has state that no checkpoint holds."""

    def train(self, site):
        losses = []

        def loss(batch):
            losses.append(self.loss(site, batch))
            return losses[-1] / len(losses)

        return fit(site, loss)


class Extended(FedAvg):
    def train(self, site):
        calls = []
        with site.model.register_forward_hook(lambda *_: calls.append(1)):
            return super().train(site) | {"calls": len(calls)}


def federation(task, **settings):
    if settings.get("method", "a")[0].isupper():
        settings["method"] = f"{__file__}:{settings['method']}"
    file = __file__ if task in ("Headed", "OwnLoop") else loop_tasks.__file__
    return loop_tasks.federation(task, file, **({"rounds": 3} | settings))


def attach(run, folder, crash_at=None, every=0):
    """Returns the list of the step counts at which the clock was read."""
    learner, times = run.learners["0"], []

    def clock():
        times.append(learner.site.progress.steps)
        if times[-1] == crash_at:
            raise Crash
        return times[-1]

    learner.partial_round = PartialRound(folder, every, clock=clock)
    return times


def crashed_in_round_two(folder, task, steps_in, **settings):
    """Returns a new federation at the start of round 2, with the file that another left after that many steps."""
    run = federation(task, **settings).step()
    attach(run, folder, crash_at=run.site("0").progress.steps + steps_in + 1)
    with pytest.raises(Crash):
        run.step()
    return federation(task, **settings).step().restart()


def assert_same_end(run, task, **settings):
    unbroken = federation(task, **settings).step().step()
    assert run.updates["0"].notes == unbroken.updates["0"].notes
    assert torch.equal(flat(run.run()), flat(unbroken.run()))


@pytest.mark.parametrize(
    ("task", "settings", "steps_in"),
    [
        ("Noisy", {"epochs": 3}, 2),
        ("Noisy", {"epochs": 3}, 6),
        ("Loaded", {"epochs": 3}, 8),
        ("Headed", {"epochs": 3, "optimiser": {"name": "adam", "accumulate": 4, "warmup": 12}}, 2),
        ("Loaded", {"steps": 9, "precision": "fp16", "method": "Remembering"}, 5),
        ("Endless", {"steps": 9}, 5),
        ("Noisy", {"epochs": 1, "method": "Twice"}, 8),
        ("OwnLoop", {"epochs": 2}, 7),
    ],
    ids=str,
)
def test_a_round_goes_on_from_its_last_checkpoint_to_the_same_bits(tmp_path, task, settings, steps_in):
    run = crashed_in_round_two(tmp_path, task, steps_in, **settings)
    start, times = run.site("0").progress.steps, attach(run, tmp_path)
    run.step()
    assert start + steps_in in times
    assert start + steps_in - 1 not in times
    assert not list(tmp_path.iterdir())
    assert_same_end(run, task, **settings)


@pytest.mark.parametrize("method", ["Counting", "Extended"])
def test_a_trainer_that_has_not_opted_in_is_never_checkpointed_within_a_round(tmp_path, method):
    run = federation("Noisy", method=method)
    attach(run, tmp_path)
    run.learners["0"].train(1)
    assert not list(tmp_path.iterdir())


def test_a_short_round_writes_nothing(tmp_path):
    run = federation("Noisy", steps=5)
    attach(run, tmp_path, every=6)
    run.step().learners["0"].train(2)
    assert not list(tmp_path.iterdir())


def damage(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_a_damaged_file_is_ignored(tmp_path):
    run = crashed_in_round_two(tmp_path, "Noisy", 3, steps=6)
    damage(tmp_path / FILE_NAME)
    times = attach(run, tmp_path)
    assert_same_end(run.step(), "Noisy", steps=6)
    assert 7 in times


def test_a_file_from_other_weights_is_ignored(tmp_path):
    crashed_in_round_two(tmp_path, "Noisy", 3, steps=6)
    run = federation("Noisy", steps=6, nodes=2).step()
    attach(run, tmp_path)
    assert_same_end(run.step(), "Noisy", steps=6, nodes=2)


def test_the_file_is_deleted_when_the_node_catches_up_past_its_round(tmp_path):
    run = crashed_in_round_two(tmp_path, "Noisy", 3, steps=6, nodes=2)
    attach(run, tmp_path)
    run.step(training=["1"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "stopped"])
@pytest.mark.slow
def test_a_daemon_loses_only_the_steps_since_its_last_checkpoint(workplace, is_killed):
    options = f"--task {loop_tasks.__file__}:Long --method fedavg --nodes 1 --rounds 3 --batch-size 4 --lr 0.05"
    options += " --steps 100 --set checkpoint.every=1 --set optimiser.momentum=0.5"
    workplace(f"run {options} --out straight")
    (workplace.folder / "hold").touch()
    launcher = workplace.start(f"run {options} --out run")
    workplace.await_hold()
    folder = workplace.run().node("0").path
    wait_for(lambda: list(folder.glob("checkpoint-*")), "the checkpoint of the round's start")
    if is_killed:
        pids = [launcher.pid, workplace.pid(0)]
        for number, pid in product((signal.SIGSTOP, signal.SIGKILL), pids):
            os.kill(pid, number)
        wait_for(lambda: all(map(is_gone, pids)))
    else:
        workplace.stop_at_hold(launcher)
    saved_steps = read_state(folder / FILE_NAME)["private"]["progress"]["steps"]
    assert 100 < saved_steps < 200
    workplace.release()
    (workplace.folder / "steps").unlink()
    workplace("resume run")
    assert len((workplace.folder / "steps").read_text()) == 300 - saved_steps
    assert workplace.models() == workplace.models("straight")
    assert not (folder / FILE_NAME).exists()
