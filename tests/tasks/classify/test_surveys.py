"""What leaves a site is rounded, and rests on ten rows or more."""

import json
from dataclasses import replace

import numpy as np
import pytest

from covey.errors import InputError
from covey.tasks.base import Setup
from covey.tasks.classify import Classify
from covey.tasks.classify.options import ClassifyOptions


@pytest.fixture
def apart(tmp_path):
    """Surveys and agrees as sites do that never see each other's files."""

    def apart(nodes, suffix=".csv"):
        setup = Setup(tuple(nodes), str(tmp_path / f"{{node}}{suffix}"), label="y")
        surveys = {node: Classify(setup, ClassifyOptions()).survey(node) for node in nodes}
        surveys = json.loads(json.dumps(surveys, allow_nan=False))
        return surveys, Classify(replace(setup), ClassifyOptions()).agree(surveys)

    return apart


def rows(count, seed=0, **columns):
    random = np.random.default_rng(seed)
    usual = {"pay": random.normal(5000, 900, count), "town": random.choice(["ayr", "ely"], count)}
    return usual | {"y": np.array(["ill", "well"])[np.arange(count) % 2]} | columns


def test_a_site_of_six_rows_tells_nothing_and_still_trains(apart, load, save, tmp_path):
    save("0.csv", **rows(200))
    save("1.csv", **rows(6, town=["ayr", "ely", "rye", "looe", "wick", "bude"]))
    surveys, encoding = apart("01")
    assert surveys["1"]["columns"] == [{"name": "pay", "type": "number"}, {"name": "town", "type": "scattered"}]
    assert surveys["1"]["classes"] == []
    assert encoding["columns"][1] == {"name": "town", "values": ["ayr", "ely"]}
    assert len(load(tmp_path / "{node}.csv", label="y", encoding=encoding).data["1"].train) == 4


@pytest.mark.parametrize("count", [17, 47, 333])
def test_no_figure_is_exact_and_a_small_change_to_one_row_does_not_show(apart, load, save, tmp_path, count):
    columns = rows(count)
    save("0.csv", **columns)
    save("1.csv", **rows(100))
    before = apart("01")[0]["0"]["columns"][0]
    training = load(tmp_path / "{node}.csv", label="y").task.origins("0").train - 1
    pay = columns["pay"][training]
    figures = np.hstack([value for value in before.values() if not isinstance(value, str)])
    exact = np.array([*pay, len(pay), pay.mean(), pay.std(), pay.var()])
    assert not np.isclose(figures[:, None], exact, rtol=1e-6).any()
    assert abs(before["mean"] - pay.mean()) < pay.std() / 7
    for row in (pay.argmin(), pay.argmax(), pay.argsort()[len(pay) // 2]):
        columns["pay"][training[row]] += 0.5
        save("0.csv", **columns)
        assert apart("01")[0]["0"]["columns"][0] == before


def test_a_few_rows_among_zeros_and_a_category_of_nine_rows_are_not_told(apart, save):
    pay, town = np.where(np.arange(300) < 9, 4321.0, 0), np.where(np.arange(300) < 9, "rye", "ayr")
    save("0.csv", **rows(300, pay=pay, town=town))
    assert apart("0")[0]["0"]["columns"] == [
        {"name": "pay", "type": "number", "count": 200, "mean": 0, "deviation": 0, "constant": False},
        {"name": "town", "type": "category", "values": ["ayr"]},
    ]


def labels(**counts):
    return np.repeat(list(counts), list(counts.values()))


def test_a_rare_class_is_named_only_by_a_site_with_ten_rows_of_it(apart, load, save, tmp_path):
    save("0.csv", **rows(100, y=labels(ill=45, well=48, gout=4, kuru=3)))
    save("1.csv", **rows(100, 1, y=labels(ill=40, well=40, gout=20)))
    surveys, encoding = apart("01")
    assert surveys["0"]["classes"] == ["ill", "well"]
    run = load(tmp_path / "{node}.csv", label="y")
    assert run.task.encoding == encoding and encoding["classes"] == ["gout", "ill", "well"]
    assert sum(map(len, vars(run.data["0"]).values())) == 97 == len(run.task.read(str(tmp_path / "0.csv")))
    assert [warning["kind"] for warning in run.task.warnings] == ["rare_classes"]
    assert "kuru" not in json.dumps([surveys, encoding, run.task.warnings])
    listed = load(tmp_path / "{node}.csv", label="y", classes="gout,ill,kuru,well")
    assert sum(map(len, vars(listed.data["0"]).values())) == 100


def test_on_one_machine_a_class_needs_ten_rows_in_all_and_one_file_keeps_every_class(load, save, tmp_path):
    for node in range(2):
        path = save(f"{node}.csv", **rows(100, node, y=labels(ill=45, well=50, gout=5)))
    for data in (tmp_path / "{node}.csv", path):
        run = load(data, label="y")
        assert run.task.encoding["classes"] == ["gout", "ill", "well"] and not run.task.warnings


@pytest.mark.parametrize(("common", "rare"), [("0", "1"), ("No", "Yes")])
def test_the_rare_half_of_a_usual_pair_needs_no_naming(apart, save, common, rare):
    save("0.csv", **rows(100, y=labels(**{common: 97, rare: 3})))
    assert apart("0")[1]["classes"] == [common, rare]


def test_sites_that_can_name_only_one_class_are_told_to_list_them(apart, save):
    save("0.csv", **rows(100, y=labels(well=97, kuru=3)))
    with pytest.raises(InputError, match=r"list the classes in classify\.classes"):
        apart("0")


def test_nodes_with_arrays_of_their_own_still_reach_one_encoding_without_surveys(load, save, tmp_path):
    for node in range(2):
        save(f"{node}.npz", pay=rows(100, node)["pay"] * (1 + node / 3), y=np.arange(100) % 2)
    first, second = (load(tmp_path / "{node}.npz", local=[node]).task.encoding for node in "01")
    assert first == second
