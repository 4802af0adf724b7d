"""A user's settings mean the same when they are given, and when they are read back from the run folder."""

import re

import pytest

from covey.errors import InputError
from covey.node.config.file import dump_config, load_config, parse_assignments
from covey.node.config.parts import build_strategy
from covey.node.learning.preparation import check_settings

METHODS = """
from collections.abc import Callable
from pydantic import Field, field_validator
from covey.methods.base import Method
from covey.settings import Settings
from covey.tasks.base import Task

class Inner(Settings):
    maxNorm: float = 1.0

class Outer(Method):
    name = "OuterLoop"
    H: int = 5
    K: int = 1
    k: int = 2
    strength: float = Field(0.5, alias="lambda")
    weights: dict[str, float] = {"Site-A": 2.0}
    by_class: dict = {1: (2, 3)}
    holes: list = [None, 1]
    ceiling: float = float("inf")
    squash: Callable = abs
    percent: float = 0.5
    inner: Inner = Inner()

    @field_validator("percent")
    @classmethod
    def as_fraction(cls, value):
        return value / 100

class Gossip(Method):
    alpha: float = 0.5

class Leader(Method):
    pass

class Classify(Method):
    alpha: float = 0.5

class Data(Task):
    class Options(Settings):
        size: int = 3
"""


@pytest.fixture
def settle(tmp_path):
    (tmp_path / "own.py").write_text(METHODS)

    def settle(text, *assignments):
        (tmp_path / "run.toml").write_text(text)
        return check_settings(load_config(tmp_path / "run.toml", parse_assignments(assignments)))

    return settle


@pytest.mark.parametrize(
    ("text", "assignments", "expected"),
    [
        ("", [], {}),
        ("h = 7\nK = 3", ["OUTERLOOP.k=4"], {"H": 7, "K": 3, "k": 4}),
        ("h = 7", ["outerloop.H=8"], {"H": 8}),
        ("H = 7", ["outerloop.h=8"], {"H": 8}),
        ("lambda = 2\npercent = 20", [], {"strength": 2.0, "percent": 0.2}),
        ("weights = { St-Mary = 1, st_mary = 2 }", [], {"weights": {"St-Mary": 1.0, "st_mary": 2.0}}),
        ("weights = { A = 1 }", ["outerloop.weights.a=2"], {"weights": {"A": 1.0, "a": 2.0}}),
        ("", ['outerloop.weights."St. Olaf=1"=3'], {"weights": {"St. Olaf=1": 3.0}}),
        ("", ["outerloop.weights.O'Neil=3"], {"weights": {"O'Neil": 3.0}}),
        ("", ["outerloop.weights={}"], {"weights": {}}),
        ("inner.maxnorm = 2", ["outerloop.inner.MaxNorm=3"], {"inner": {"maxNorm": 3.0}}),
    ],
)
def test_settings_keep_their_spelling_and_values_through_the_saved_config(settle, text, assignments, expected):
    settled = settle(f'method = "own.py:Outer"\n[outerloop]\n{text}', *assignments)
    for config in (settled, settle(dump_config(settled))):
        method = build_strategy(config).method
        assert method.model_dump() == type(method)().model_dump() | expected


def test_the_saved_config_pins_the_defaults_that_it_can_hold(settle):
    table = settle('method = "own.py:Outer"').tables["outerloop"]
    assert table == {"H": 5, "K": 1, "k": 2, "lambda": 0.5, "weights": {"Site-A": 2.0}, "inner": {"maxNorm": 1.0}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('method = "own.py:Gossip"', "'gossip', which is one of Covey's own; give the class a name of its own"),
        ('task = "own.py:Data"', "'data', which is one of Covey's own"),
        ('method = "own.py:Classify"', "'classify', which is the name of the task Classify"),
        ('method = "own.py:Outer"\nouterloop = { H = 1, h = 2 }', "outerloop.H: is set twice"),
        ('method = "own.py:Outer"\nouterloop.inner.maxnor = 1', "did you mean maxNorm?"),
    ],
)
def test_a_name_that_would_be_ambiguous_is_refused(settle, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        settle(text)


def test_a_class_without_settings_may_have_the_name_of_a_section(settle):
    settled = settle('method = "own.py:Leader"\nmode = "leader"\nleader.count = 2')
    assert settle(dump_config(settled)).leader.count == 2
