"""Copies stay in one part, and what else would flatter the scores is named."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from covey.tasks.base import Setup, Task
from covey.tasks.common.holdout import FORMAT_1


def named(x):
    return {f"f{number}": column for number, column in enumerate(np.asarray(x).T)}


def parts_of(run):
    """The origins of each part, over all nodes."""
    return [np.concatenate(pieces) for pieces in zip(*map(run.task.origins, run.names), strict=True)]


def assert_apart(parts, total):
    train, validation, test = map(set, parts)
    assert not (train & validation or train & test or validation & test)
    assert [len(part) / total for part in parts] == pytest.approx([0.7, 0.1, 0.2], abs=0.06)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", ["all.csv", "all.npz"])
@pytest.mark.parametrize("split", ["iid", "dirichlet:1", "by:site"])
def test_copies_stay_in_one_part_across_all_nodes(load, save, random, name, split):
    x, y, originals = random.normal(size=(200, 4)), random.integers(0, 2, 200), random.integers(0, 200, 900)
    site = {"site": np.arange(900) % 3} if "by" in split else {}
    run = load(save(name, **named(x[originals]), y=y[originals], **site), nodes=3, split=split, label="y")
    assert_apart([originals[rows - 1] for rows in parts_of(run)], 900)
    assert not run.task.warnings


def test_copies_are_found_behind_ids_and_gaps_and_when_only_a_rare_class_was_oversampled(load, save, random):
    originals = np.r_[np.arange(500), np.repeat(np.arange(500, 520), 25)]
    x = np.where(random.random((520, 4)) < 0.1, np.nan, random.normal(size=(520, 4)))
    extras = {"id": random.permutation(1000), "note": [f"note {row}" for row in range(1000)]}
    run = load(save("all.csv", **extras, **named(x[originals]), y=(originals >= 500) * 1), nodes=3, label="y")
    parts = [originals[rows - 1] for rows in parts_of(run)]
    assert_apart(parts, 1000)
    assert all((part >= 500).any() for part in parts)


@pytest.mark.parametrize("name", ["all.csv", "all.npz"])
def test_whole_numbers_that_never_repeat_are_named_and_hide_no_copies(load, save, random, name):
    x, y, originals = random.normal(size=(200, 4)), random.integers(0, 2, 200), np.arange(600) % 200
    run = load(
        save(name, MRN=random.choice(10**6, 600, replace=False), **named(x[originals]), y=y[originals]), label="y"
    )
    assert_apart([originals[rows - 1] for rows in parts_of(run)], 600)
    assert f"column {'mrn' if 'csv' in name else 'x[:, 0]'!r} never repeat" in run.task.notices[-1]


def test_copies_stay_in_one_part_among_rows_that_overlap(load, save, random):
    x, y = random.normal(size=(300, 4)), np.arange(300) // 150
    parts = parts_of(load(save("all.csv", **named(np.tile(x, (2, 1))), y=np.tile(y, 2)), label="y", overlap=1))
    assert not set((parts[0] - 1) % 300) & set((parts[2] - 1) % 300)


def test_copies_of_an_image_file_stay_in_one_part(load, tmp_path, random):
    for number in range(60):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(random.integers(0, 256, (6, 6), np.uint8)).save(folder / f"{number}.bmp")
        shutil.copy(folder / f"{number}.bmp", folder / f"{number}.copy.bmp")
    assert_apart([[name.split(".")[0] for name in part] for part in parts_of(load(tmp_path))], 120)


@pytest.mark.parametrize("one_hot", [False, True])
def test_rows_that_repeat_by_nature_are_split_like_any_others(load, save, random, one_hot):
    levels = random.integers(0, 4, (1500, 3))
    x = np.eye(4)[levels].reshape(1500, -1) if one_hot else np.array(list("abcd"))[levels]
    y = levels.sum(1) % 2
    run = load(save("few.csv", **named(x), y=y), label="y")
    distinct = load(save("distinct.csv", f=random.normal(size=1500), y=y), label="y")
    assert all(map(np.array_equal, parts_of(run), parts_of(distinct)))
    assert not run.task.notices


def test_too_few_distinct_rows_for_the_nodes_still_run_with_a_warning(load, save, random):
    x = np.tile(random.normal(size=(12, 5)), (20, 1))
    run = load(save("all.csv", **named(x), y=np.arange(240) % 2), nodes=30, label="y")
    assert [warning["kind"] for warning in run.task.warnings] == ["copies"]


def test_divide_keeps_copies_together_unless_the_run_is_older(random):
    originals = torch.arange(600) % 100
    samples = TensorDataset(torch.from_numpy(random.normal(size=(100, 2, 3))).bfloat16()[originals], originals)
    task = Task(Setup(("a",)), Task.Options())
    assert_apart([part.tensors[1].tolist() for part in vars(task.divide(samples, "a")).values()], 600)
    distinct = task.divide(TensorDataset(torch.arange(600), originals), "a")
    task.encoding = {FORMAT_1: True}
    assert torch.equal(task.divide(samples, "a").test.tensors[1], distinct.test.tensors[1])


def kinds(run):
    return [warning["kind"] for warning in run.task.warnings]


@pytest.mark.parametrize(
    "leak",
    [
        lambda y, random: 7 - 3 * y,
        lambda y, random: np.array(["home", "ward", "morgue"])[y],
        lambda y, random: y + random.normal(0, 0.05, len(y)),
        lambda y, random: np.where(random.random(len(y)) < 0.01, 0, y),
        lambda y, random: np.where(y == 1, random.normal(size=len(y)), np.nan),
        lambda y, random: y * random.integers(1, 40, len(y)),
    ],
    ids=["recoded", "in words", "blurred", "nearly", "filled in for one class", "zero for one class"],
)
def test_a_column_that_gives_the_label_away_is_named(load, save, random, leak):
    y = random.integers(0, 2, 600)
    path = save("all.csv", **named(random.normal(size=(600, 4))), after=leak(y, random), y=y)
    (warning,) = load(path, label="y").task.warnings
    assert warning["kind"] == "label_leak" and "column 'after' gives the label away" in warning["text"]
    assert not kinds(load(path, label="y", ignore="after"))


def test_the_row_number_of_a_sorted_file_gives_the_label_away(load, save, random):
    path = save("all.npz", **named(random.normal(size=(300, 3))), line=np.arange(300), y=np.arange(300) // 100)
    assert "'x[:, 3]' gives the label away" in load(path).task.warnings[0]["text"]


@pytest.mark.parametrize("name", ["all.csv", "all.npz"])
def test_rows_in_time_order_are_named_until_overlap_is_set(load, save, random, name):
    path = save(name, **named(random.normal(size=(3000, 5)).cumsum(0)), y=np.repeat(random.integers(0, 3, 60), 50))
    assert kinds(load(path, label="y")) == ["time_order"]
    assert not kinds(load(path, label="y", overlap=1))


@pytest.mark.parametrize(
    "amount",
    [lambda z: (300 + 80 * z).round(), lambda z: (10 + 3 * z).round().clip(1), lambda z: (z * 4).round() / 2],
    ids=["prices", "years", "halves"],
)
def test_a_label_that_is_an_amount_is_named(load, save, random, amount):
    x = random.normal(size=(2000, 4))
    path = save("all.csv", **named(x), y=amount(0.8 * x[:, 0] + 0.6 * random.normal(size=2000)))
    assert kinds(load(path, label="y")) == ["label_is_amount"]


@pytest.mark.parametrize("order", ["as drawn", "by class", "by a column", "by class and a column", "by batch"])
@pytest.mark.parametrize("kind", ["threshold", "far clusters", "numbered classes"])
def test_ordinary_data_is_not_warned_of_however_easy_or_sorted(load, save, random, kind, order):
    x, batches = random.normal(size=(1500, 6)), random.integers(0, 4, 1500)
    x[:, 1] += x[:, 0] + batches
    y = (x[:, 0] > 0) * 1 if kind == "threshold" else random.integers(0, 3 if kind == "far clusters" else 40, 1500)
    if kind != "threshold":
        x += 10 * random.normal(size=(40, 6))[y]
    keys = {"by class": [y], "by a column": [x[:, 0]], "by class and a column": [x[:, 0], y], "by batch": [y, batches]}
    rows = np.lexsort(keys.get(order, [np.arange(1500)]))
    assert not kinds(load(save("all.csv", **named(x[rows]), y=y[rows]), label="y"))
