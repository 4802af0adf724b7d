import numpy as np
import pytest
import torch

from covey.errors import InputError

X, Y = np.arange(400.0).reshape(100, 4), np.arange(100) % 4


@pytest.fixture
def npz(tmp_path):
    def npz(name="all", **arrays):
        np.savez(tmp_path / f"{name}.npz", **arrays)
        return tmp_path / f"{name}.npz"

    return npz


def test_files_per_node_are_used_as_they_are(load, npz, tmp_path):
    x = np.arange(1050.0)[:, None]
    npz("0", x=x, y=np.arange(1050) % 2)
    npz("1", x=x, y=np.arange(1050) % 5)
    run = load(tmp_path / "{node}.npz")
    inputs, targets = run.data["1"].train.tensors
    assert (len(inputs), inputs.dtype, targets.dtype) == (735, torch.float32, torch.int64)
    assert torch.equal(inputs[:, 0].long() % 5, targets)
    assert run.task.encoding["classes"] == ["0", "1", "2", "3", "4"]


def test_class_numbers_that_count_from_one_are_told_to_count_from_zero(load, npz):
    with pytest.raises(InputError, match="y holds 4, but the run's classes are numbered from 0 to 3"):
        load(npz(x=X, y=Y + 1), classes="1,2,3,4")


def test_token_ids_stay_integers(load, npz):
    inputs, _ = load(npz(x=X.astype(np.int32) + 2**24, y=Y)).data["0"].train.tensors
    assert inputs.dtype == torch.int64
    assert set((inputs % 4).flatten().tolist()) == {0, 1, 2, 3}


def test_label_groups_shift_all_three_parts(load, npz):
    run = load(npz(x=Y[:, None] * 1.0, y=Y), nodes=3, label_groups=2)
    for parts, shift in zip(run.data.values(), [0, 1, 0], strict=True):
        for inputs, targets in (part.tensors for part in vars(parts).values()):
            assert torch.equal((inputs[:, 0].long() + shift) % 4, targets)


def test_text_labels_and_a_group_array(load, npz):
    path = npz(x=X, y=np.array(["c10", "c2"])[Y % 2], site=np.where(X[:, 0] < 200, "north", "south"))
    run = load(path, nodes=["south", "north"], split="by:site")
    assert run.task.encoding["classes"] == ["c2", "c10"]
    assert run.data["south"].train.tensors[0].min() >= 200


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.where(X == 30, np.nan, X), "y": Y}, r"all.npz: x\[7, 2\] is nan"),
        ({"x": X * 1e300, "y": Y}, r"x\[0, 1\] is inf"),
        ({"x": X, "labels": Y}, "no array named 'y'; it holds 'x', 'labels'"),
        ({"x": X, "y": Y[1:]}, "one value for each of x's 100 rows"),
        ({"x": X, "y": Y - 1}, r"y\[0\] is -1"),
        ({"x": X, "y": Y / 2}, r"y\[1\] is 0.5"),
        ({"x": X, "y": Y * 0}, "the only class"),
        ({"x": X.astype(object), "y": Y}, "save plain arrays"),
        ({"x": X[:3], "y": Y[:3]}, "node 0 has too little data"),
    ],
)
def test_bad_arrays_are_named(load, npz, arrays, message):
    with pytest.raises(InputError, match=message):
        load(npz(**arrays))


def test_sites_of_different_shapes_or_without_a_file_are_named(load, npz, tmp_path):
    npz("0", x=X, y=Y)
    with pytest.raises(InputError, match=r"1\.npz: no such file"):
        load(tmp_path / "{node}.npz")
    npz("1", x=X[:, :3], y=Y)
    with pytest.raises(InputError, match=r"node 1's have \[3\]"):
        load(tmp_path / "{node}.npz")


@pytest.mark.parametrize(
    "shape", [(), (5,), (3, 40), (40, 3), (2, 3), (9, 9), (1, 28, 28), (3, 40, 33), (12, 12, 3), (2, 3, 4, 5)]
)
def test_a_built_in_model_fits_samples_of_any_shape(load, npz, shape):
    run = load(npz(x=np.ones((100, *shape), np.uint8), y=Y))
    assert run.model(run.data["0"].test.tensors[0]).shape == (10, 4)


MODELS = """
from torch import nn
def sized(inputs, classes): return nn.Linear(inputs, classes)
def roomy(classes=9): return nn.Linear(4, classes)
def narrow(): return nn.Linear(3, 4)
def few(): return nn.Linear(4, 2)
def pair(): return nn.LSTM(4, 4)
def needy(width): return nn.Linear(4, width)
"""


@pytest.fixture
def with_model(load, npz, tmp_path):
    (tmp_path / "own_nets.py").write_text(MODELS)
    return lambda name: load(npz(x=X, y=Y), model=f"{tmp_path}/own_nets.py:{name}")


def test_an_own_model_gets_what_it_asks_for_and_keeps_its_defaults(with_model):
    assert with_model("sized").model.weight.shape == (4, 4)
    assert "has 9 outputs" in with_model("roomy").task.notices[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("narrow", r"shape \[2, 4\] failed"),
        ("few", "has 4 classes"),
        ("pair", "gives a tuple"),
        ("needy", "asks for 'width'"),
    ],
)
def test_a_model_that_does_not_fit_is_caught(with_model, name, message):
    with pytest.raises(InputError, match=message):
        with_model(name)


def test_an_epoch_has_no_tiny_last_batch(load, npz):
    run = load(npz(x=X, y=Y))
    batches = list(run.task.batches(run.data["0"].train, 32, torch.Generator().manual_seed(0)))
    assert [len(targets) for _, targets in batches] == [18, 17]
    assert len(torch.cat([inputs[:, 0] for inputs, _ in batches]).unique()) == 35


def test_class_names_in_bytes_that_are_not_utf8_stay_apart(load, npz):
    assert len(load(npz(x=X, y=np.array([b"p\xe2te", b"p\xe8te"])[Y % 2])).task.encoding["classes"]) == 2


def test_scoring_on_the_runs_own_data_is_said_not_to_be_held_out(load, npz, tmp_path, monkeypatch):
    for name in ("0", "1", "new"):
        npz(name, x=X, y=Y)
    task = load(tmp_path / "{node}.npz").task
    monkeypatch.chdir(tmp_path)
    task.read("new.npz")
    assert not task.notices
    task.read("1.npz")
    assert "not held-out" in task.notices[0]
