import re

import pytest

from covey.errors import InputError
from covey.node.config.file import dump_config, load_config, parse_assignments
from covey.node.learning.preparation import prepare_new
from support.clusters import write_samples

TASKS = """
import torch
from torch.utils.data import TensorDataset
from covey.tasks.base import Task

class Open(Task):
    def data(self, node):
        return self.divide(TensorDataset(torch.randn(20, 2), torch.randn(20, 1)), node)

    def loss(self, outputs, targets):
        return (outputs - targets).square().mean()

def net():
    return torch.nn.Linear(2, 1)

class Own(Open):
    def model(self):
        return net()

class Labelled(Own):
    def data(self, node):
        assert self.setup.label
        return super().data(node)

class Scaled(Own):
    def optimiser(self, parameters, lr):
        return torch.optim.RMSprop(parameters, lr / 10)

class Detached(Own):
    def optimiser(self, parameters, lr):
        return torch.optim.SGD(net().parameters(), lr)

class Fixed(Own):
    def optimiser(self, parameters, lr):
        return torch.optim.RMSprop(parameters, 0.01)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(TASKS)

    def start(assignments="", text=""):
        (tmp_path / "run.toml").write_text(text or 'task = "own.py:Own"\nmethod = "fedavg"')
        return prepare_new(load_config(tmp_path / "run.toml", parse_assignments(assignments.split())), ["a", "b"])

    return start


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ("model=own.py:net", "model: has no effect, as the task Own builds a model of its own"),
        ("label=y", "label: has no effect, as the task Own never reads it"),
        ("data=rows.csv", "data: has no effect"),
        ("split=iid", "split: has no effect"),
        ("task=own.py:Scaled optimiser.name=adam", "optimiser.name: has no effect, as the task Scaled builds an"),
        ("task=own.py:Fixed lr=0.5", "lr: has no effect"),
        ("leader.count=1", "leader.count: has no effect, as it is for --mode leader"),
        ("mode=leader topology=ring", "topology: has no effect"),
        ("mode=leader gossip.redraw_every=2", "gossip.redraw_every: has no effect"),
        ("gossip.staleness=1", "gossip.staleness: has no effect, as it is for --mode async"),
        ("optimiser.step_rounds=2", "optimiser.step_rounds: has no effect"),
        ("fedprox.mu=0.5", "fedprox.mu: has no effect, as the run uses another method or task"),
    ],
)
def test_a_setting_without_effect_is_refused(start, assignments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        start(assignments)


@pytest.mark.parametrize(
    "assignments",
    [
        "task=own.py:Open model=own.py:net",
        "task=own.py:Labelled label=y",
        "task=own.py:Scaled lr=0.5 optimiser.schedule=step optimiser.step_rounds=2",
        "mode=leader topology=full leader.count=1",
        "mode=async gossip.staleness=1",
    ],
)
def test_a_setting_with_an_effect_is_taken_and_its_saved_config_runs_again(start, assignments):
    config = start(assignments).config
    assert start(text=dump_config(config)).config == config


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ("data=a.npz label=kind", "label: has no effect, as the data is not a table"),
        ("data={node}.npz split=dirichlet:0.5", "split: has no effect, as each node has its own data"),
        ("data=a.npz classify.groups_per_node=2", "classify.groups_per_node: has no effect"),
    ],
)
def test_a_setting_that_does_not_suit_the_data_is_refused(start, tmp_path, assignments, message):
    for seed, name in enumerate("ab"):
        write_samples(tmp_path / f"{name}.npz", seed)
    with pytest.raises(InputError, match=re.escape(message)):
        start(assignments, 'method = "fedavg"')


def test_the_default_rate_suits_the_optimiser_and_a_given_one_stands(start):
    assert [start(given).config.lr for given in ("", "optimiser.name=adam", "optimiser.name=adam lr=0.1")] == [
        0.1,
        0.001,
        0.1,
    ]


def test_a_file_may_hold_the_settings_of_another_method(start):
    config = start(text='task = "own.py:Own"\nmethod = "fedavg"\n[fedprox]\nMu = 0.5').config
    assert config.tables["fedprox"] == {"mu": 0.5}


def test_only_a_runs_own_config_may_hold_settings_without_effect(tmp_path, start):
    saved = 'format = 1\ntask = "../own.py:Own"\nmethod = "fedavg"\nmode = "leader"\ntopology = "ring"\nlabel = "y"'
    (tmp_path / "old").mkdir()
    for name, text in {"roster.json": "", "config.toml": saved, "copy.toml": saved}.items():
        (tmp_path / "old" / name).write_text(text)
    assert prepare_new(load_config(tmp_path / "old/config.toml"), ["a", "b"]).config.topology == "ring"
    for file, given in [("config.toml", {"topology": "star"}), ("copy.toml", {})]:
        with pytest.raises(InputError, match="topology: has no effect"):
            prepare_new(load_config(tmp_path / "old" / file, given), ["a", "b"])


def test_a_file_is_held_to_the_settings_of_its_own_method(start):
    with pytest.raises(InputError, match=r"fedavg\.keep_local: has no effect"):
        start(text='task = "own.py:Own"\nmethod = "fedavg"\n[fedavg]\nkeep_local = "haed"')


def test_a_copy_of_a_saved_config_is_not_refused_for_the_defaults_in_it(start, tmp_path):
    write_samples(tmp_path / "a.npz", 0)
    config = start("data=a.npz", 'method = "finp"').config
    assert start(text=dump_config(config)).config.model_dump() == config.model_dump()


def test_an_optimiser_of_other_parameters_is_refused(start):
    with pytest.raises(InputError, match="has none of the model's parameters"):
        start("task=own.py:Detached")
