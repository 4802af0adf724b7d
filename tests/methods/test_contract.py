"""What every built-in method must stand, through real daemons. A new method joins by being in `methods/`."""

import json
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load

from covey.methods.base import Method
from covey.tasks.plugins import built_in_classes
from support.federation import Federation
from support.processes import TOY

METHODS = built_in_classes(Method)
NODES, ROUNDS = 5, 5


@dataclass(frozen=True)
class Terms:
    """How a method departs from the rule, and so how it is tested."""

    batch_norm: bool = True
    uses_the_tasks_batches: bool = True
    repeatable: bool = True
    """Privacy noise is not."""
    any_leader_agrees: bool = True
    """Not so where the leader judges by its own data."""
    settings: dict = field(default_factory=dict)
    """Those of its own that let it serve a classifier."""


TERMS = {
    "dpsgd": Terms(batch_norm=False, uses_the_tasks_batches=False, repeatable=False),
    "fedarks": Terms(settings={"rk": False}),
    "fedvsr": Terms(settings={"wavelet_weight": 0}),
    "trust": Terms(any_leader_agrees=False),
}


def options(name, mode):
    terms = TERMS.get(name, Terms())
    model = "norm" if terms.batch_norm else "plain"
    own = "".join(f" --set {name}.{key}={json.dumps(value)}" for key, value in terms.settings.items())
    return f"--method {name} --mode {mode} --nodes {NODES} --rounds {ROUNDS} --threads 1 --set toy.model={model}{own}"


def in_one_process(name, mode, model):
    tables = {"toy": {"model": model}, name: TERMS.get(name, Terms()).settings}
    settings = {"nodes": NODES, "rounds": ROUNDS, "epochs": 1, "tables": tables}
    return Federation(method=name, mode=mode, task=f"{TOY}:Gated", **settings).run()


def assert_sound(state, first):
    assert {key: tensor.dtype for key, tensor in state.items()} == {key: tensor.dtype for key, tensor in first.items()}
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert all((tensor >= 0).all() for key, tensor in state.items() if key.endswith("running_var"))


@pytest.mark.parametrize("name", METHODS)
def test_arrival_order_and_a_stop_and_resume_change_no_byte(workplace, name):
    mode, terms = METHODS[name].modes[0], TERMS.get(name, Terms())
    workplace.hold(1, 3 if terms.uses_the_tasks_batches else "scoring 2")
    launcher = workplace.toy(f"{options(name, mode)} --set toy.seconds=0.02")
    workplace.stop_at_hold(launcher)
    workplace("resume run")
    reference = in_one_process(name, mode, "norm" if terms.batch_norm else "plain")
    for node, stored in workplace.models().items():
        expected = reference.learners[node].state_dict()
        assert_sound(load(stored), expected)
        assert [event["round"] for event in workplace.events(node)] == list(range(1, ROUNDS + 1))
        assert all(event["metrics"]["loss"] is not None for event in workplace.events(node))  # null if not finite
        if terms.repeatable:
            torch.testing.assert_close(load(stored), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if "leader" in method.modes])
def test_a_new_leader_in_every_round_changes_no_byte(workplace, name):
    terms = TERMS.get(name, Terms())
    workplace.toy(f"{options(name, 'leader')} --set leader.rotate_every=1").wait()
    assert len({event["leader"] for event in workplace.events(0)}) == ROUNDS
    reference = in_one_process(name, "leader", "norm" if terms.batch_norm else "plain")
    for node, stored in workplace.models().items():
        expected = reference.learners[node].state_dict()
        assert_sound(load(stored), expected)
        if terms.repeatable and terms.any_leader_agrees:
            torch.testing.assert_close(load(stored), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", METHODS)
def test_a_bfloat16_model_stays_bfloat16_and_sound(name):
    model = "bf16" if TERMS.get(name, Terms()).batch_norm else "plain bf16"
    federation = in_one_process(name, METHODS[name].modes[0], model)
    first = federation.experiment.model.state_dict()
    for learner in federation.learners.values():
        assert_sound(learner.state_dict(), first)
        assert learner.state_dict()["0.weight"].dtype == torch.bfloat16
        assert not torch.equal(learner.state_dict()["0.weight"], first["0.weight"])


@pytest.mark.parametrize("name", METHODS)
def test_a_model_that_holds_copies_of_its_weights_as_on_a_gpu_learns_the_same(name, monkeypatch):
    terms = TERMS.get(name, Terms())
    arguments = name, METHODS[name].modes[0], "norm" if terms.batch_norm else "plain"
    viewing = in_one_process(*arguments)
    monkeypatch.setattr(torch.nn.Parameter, "is_cpu", False, raising=False)
    copying = in_one_process(*arguments)
    site = copying.site("0")
    assert not {value.data_ptr() for value in site.model.parameters()} & {
        t.data_ptr() for t in site.weights.tensors.values()
    }
    if terms.repeatable:
        torch.testing.assert_close(copying.learners["0"].state_dict(), viewing.learners["0"].state_dict())
