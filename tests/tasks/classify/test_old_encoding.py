"""Runs and models of Covey 0.1.0 get the tensors that they had. The expected values are that version's own."""

import numpy as np
import pytest
import xxhash

from covey.tasks.base import Setup
from covey.tasks.classify import Classify
from covey.tasks.classify.options import ClassifyOptions

ROWS = np.arange(160) % 80
COLUMNS = {
    "mass": np.where(ROWS == 3, 2.0**30, 50 + ROWS * 37 % 41),
    "age": np.where(ROWS % 9 == 0, -9999, ROWS),
    "town": np.where(ROWS < 3, "rye", "ayr"),
    "y": ROWS % 2,
}
ENCODING = {
    "classes": ["0", "1"],
    "numbered": False,
    "shape": [4],
    "columns": [
        {"name": "mass", "mean": 9587049.94642857, "scale": 101005101.25111483},
        {"name": "age", "mean": -946.75, "scale": 2987.465216474136},
        {"name": "town", "values": ["ayr", "rye"]},
    ],
}
PARTS, INPUTS = ["29628e73172cfd6d", "ae85585176f01c69"], "74ef7b865f541f6f"


def digest(tensors):
    return xxhash.xxh3_64_hexdigest(b"".join(tensor.numpy().tobytes() for tensor in tensors))


def digests(task):
    parts = [vars(task.data(node)).values() for node in task.setup.nodes]
    return [digest(tensor for part in own for tensor in part.tensors) for own in parts]


@pytest.fixture
def task(save):
    return Classify(Setup(("a", "b"), str(save("old.csv", **COLUMNS)), label="y"), ClassifyOptions())


def test_a_stored_run_keeps_its_split_and_its_outliers(task):
    task.encoding = ENCODING | {"format_1": True}
    assert digests(task) == PARTS


def test_a_node_that_stored_no_encoding_reaches_the_old_one_again(task):
    task.encoding = {"format_1": True}
    task.encoding = task.agree({"b": task.survey("b")})
    assert task.encoding == ENCODING | {"format_1": True}
    assert digests(task) == PARTS


def test_a_stored_model_gets_the_same_inputs(task):
    task.encoding = ENCODING
    assert digest([task.inputs(task.setup.data)]) == INPUTS
