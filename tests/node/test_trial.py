"""What would fail in a daemon fails before the start, with the user's own line. Nothing else does."""

import os
import re
import time

import psutil
import pytest
import torch

from covey.errors import InputError
from covey.node.config.file import load_config, parse_assignments
from covey.node.learning.child import ChildDiedError, call_in_child
from covey.node.learning.preparation import prepare_new
from support.processes import wait_for

CODE = """
import os
from dataclasses import replace
import torch
from torch import nn
from torch.utils.data import TensorDataset
from covey.methods.base import Method, Outcome
from covey.tasks.base import Parts, Task

class Fine(Task):
    sizes = 40, 10, 20

    def data(self, node):
        inputs = torch.randn(sum(self.sizes), 3)
        return Parts(*map(TensorDataset, inputs.split(self.sizes), inputs.sum(1).split(self.sizes)))

    def model(self):
        return nn.Linear(3, 1)

    def loss(self, outputs, targets):
        return (outputs[:, 0] - targets).square().mean()

class Detached(Fine):
    def loss(self, outputs, targets):
        return outputs.exp().sub_(targets[:, None]).square().mean()

class Squeezed(Fine):
    sizes = 41, 10, 20

    def loss(self, outputs, targets):
        return outputs.squeeze().dot(targets)  # in Squeezed

class BadScore(Fine):
    def metrics(self, outputs, targets):
        return {"r": outputs @ targets.view(-1, 2)}  # in BadScore

class NeedsManyRows(Fine):
    def metrics(self, outputs, targets):
        return {"tenth worst": (outputs[:, 0] - targets).topk(10).values[-1]}

class Counter(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += self.training
        return super().forward(inputs)

class Counting(Fine):
    def model(self):
        return Counter()

class Fixed(Fine):
    def model(self):
        return nn.Linear(3, 1).requires_grad_(False)

class Crashing(Fine):
    def metrics(self, outputs, targets):
        if "COVEY_TRIAL" in os.environ:
            os.kill(os.getpid(), 9)

class NoOutcome(Method):
    def combine(self, site, updates):  # in NoOutcome
        return site.start

class RawWeights(Method):
    def combine(self, site, updates):  # in RawWeights
        return Outcome(site.start.tensors, {})

class NoUpdate(Method):
    def send(self, site, update):  # in NoUpdate
        pass

class NoNotes(Method):
    def train(self, site):  # in NoNotes
        super().train(site)

class NoWeight(Method):
    def weigh(self, site, update):  # in NoWeight
        pass

class FloatLoss(Method):
    def loss(self, site, batch):  # in FloatLoss
        return super().loss(site, batch).item()

class BadAdopt(Method):
    def adopt(self, site, counted):
        site.memory["seen"] += 1  # in BadAdopt

class KeepsAnObject(Method):
    def adopt(self, site, counted):
        site.memory["seen"] = object()

class NeedsAll(Method):
    def combine(self, site, updates):
        return Outcome(list(updates)[3].weights, {})

class OwnLoop(Method):
    def train(self, site):
        return {}
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(CODE)

    def start(assignments):
        settings = parse_assignments(["task=own.py:Fine", "batch_size=8", *assignments.split()])
        return prepare_new(load_config(None, settings), list("abcd"))

    return start


@pytest.mark.parametrize(
    ("key", "name"),
    [("task", name) for name in ("Squeezed", "BadScore")]
    + [("method", name) for name in ("NoOutcome", "RawWeights", "NoUpdate", "NoNotes", "NoWeight", "FloatLoss")]
    + [("method", "BadAdopt")],
)
def test_a_fault_at_any_stage_of_the_round_names_the_users_line(start, key, name):
    line = next(number for number, text in enumerate(CODE.splitlines(), 1) if text.endswith(f"# in {name}"))
    with pytest.raises(InputError, match=rf'own\.py", line {line}\b'):
        start(f"{key}=own.py:{name}")


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ("task=own.py:Detached", "modified by an inplace operation"),
        ("task=own.py:Fixed", "the model has nothing to train"),
        ("task=own.py:Crashing", "died: it was killed by signal 9"),
        ("method=own.py:KeepsAnObject", "a checkpoint cannot hold a object"),
        ("method=own.py:OwnLoop optimiser.clip=1", "optimiser.clip: has no effect"),
        ("method=local aggregator=median", "aggregator: has no effect, as no tensor leaves the node"),
    ],
)
def test_a_run_that_cannot_work_is_refused_with_the_cause(start, assignments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        start(assignments)


@pytest.mark.parametrize("assignments", ["task=own.py:NeedsManyRows", "method=own.py:NeedsAll"])
def test_what_fails_only_on_few_samples_or_nodes_is_not_refused(start, assignments):
    assert start(assignments).task.notices == []


def test_the_trial_leaves_the_model_and_the_environment_as_they_were(start):
    experiment, untrained = start(""), start("epochs=0")
    assert torch.equal(experiment.model.weight, untrained.model.weight)
    assert experiment.model.weight.grad is None and "COVEY_TRIAL" not in os.environ


def test_a_buffer_that_training_changes_is_shared(start):
    first = start("task=own.py:Counting").first
    assert first.tensors["calls"] == 0 and not first.layout.frozen_digests


def test_a_child_that_only_waits_is_given_up_with_its_own_children(tmp_path):
    def wait():
        if grandchild := os.fork():
            (tmp_path / "pid.new").write_text(str(grandchild))
            (tmp_path / "pid.new").rename(tmp_path / "pid")
        time.sleep(300)

    with pytest.raises(TimeoutError):
        call_in_child(wait, limit=60, idle_limit=1)
    pid = int((tmp_path / "pid").read_text())
    wait_for(lambda: not is_running(pid))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_child_that_exits_without_a_result_is_named():
    with pytest.raises(ChildDiedError, match="exited with status 7"):
        call_in_child(lambda: os._exit(7), limit=60, idle_limit=60)
