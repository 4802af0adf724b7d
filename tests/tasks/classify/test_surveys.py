"""What leaves a site is rounded, and rests on ten rows or more."""

import json
from dataclasses import replace

import numpy as np
import pytest

from covey.errors import InputError
from covey.tasks.base import Setup
from covey.tasks.classify import Classify
from covey.tasks.classify.encoding.moments import figures_of
from covey.tasks.classify.encoding.outliers import Outliers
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


@pytest.mark.parametrize("count", [30, 300])
@pytest.mark.parametrize("sparse", [False, True])
def test_no_figure_follows_one_row(count, sparse):
    column = np.random.default_rng(1).lognormal(2, 0.8, count)
    if sparse:
        column = np.r_[column[:7], -column[7:14], np.zeros(count - 14)]
    for values in ([150, 600, 4800, 1e9], [1e-3, 1e-30]):
        found = [figures_of(np.r_[value, column[1:]], np.arange(count), Outliers()) for value in values]
        assert "high" in found[0] and all(figures == found[0] for figures in found)


@pytest.mark.parametrize(("cells", "told"), [(1, False), (9, False), (100, True)])
def test_a_unit_or_a_code_is_told_only_from_ten_rows(apart, save, cells, told):
    columns = rows(300, history=np.where(np.arange(300) < cells, "2 relapses", ""))
    columns["pay"][:cells] = -9999
    save("0.csv", **columns)
    text = json.dumps(apart("0"))
    assert ("relapse" in text) == ("-9999" in text) == told


def test_on_one_machine_a_category_needs_ten_rows_in_all(apart, load, save, tmp_path):
    towns = [f"town {number}" for number in range(20)]
    for node in range(5):
        save(f"{node}.csv", **rows(121, node, town=[*towns * 6, f"hamlet {node}"]))
    run = load(tmp_path / "{node}.csv", nodes=5, label="y")
    assert run.task.encoding["columns"][1] == {"name": "town", "values": towns} and not run.task.notices
    assert [column["name"] for column in apart("01234")[1]["columns"]] == ["pay"]


def test_a_notice_counts_the_cells_of_rare_categories(load, save):
    towns = np.r_[["ayr"] * 200, [f"town {number % 25}" for number in range(100)]]
    run = load(save("all.csv", **rows(300, town=towns)), nodes=1, label="y")
    training = run.task.origins("0").train
    assert f"{(training > 200).sum()} of {len(training)} training cells in 'town' are read as no" in run.task.notices[0]


@pytest.mark.parametrize("one_file", [False, True])
@pytest.mark.parametrize(("column", "kind"), [("y", "label_coding"), ("town", "category_coding")])
@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["ill well", "0 1"], "1"),
        (["ill well", "sick fit", "ill well"], "1"),
        (["female male", "female male", "f m"], "2"),
        (["cat dog", "cow hen"], ""),
        (["cat dog", "cow hen", "ant bee"], ""),
        (["cat dog", "cat dog", "hen"], ""),
        (["cat dog", "cat dog", "dog hen"], ""),
        (["a b", "a b", "c d", "c d"], ""),
    ],
    ids=str,
)
def test_a_site_that_writes_the_same_things_otherwise_is_named(
    load, save, tmp_path, one_file, column, kind, words, named
):
    sites = [rows(90, node, **{column: np.resize(np.repeat(own.split(), 3), 90)}) for node, own in enumerate(words)]
    for node, columns in enumerate(sites):
        save(f"{node}.csv", **columns)
    joined = {key: np.concatenate([columns[key] for columns in sites]) for key in sites[0]}
    save("all.csv", **joined, site=np.repeat(range(len(sites)), 90))
    data, settings = (tmp_path / "all.csv", {"split": "by:site"}) if one_file else (tmp_path / "{node}.csv", {})
    settings |= {"nodes": len(sites), "label": "y", "categorical": "town"}
    task = load(data, **settings).task
    assert [(each["kind"], each["text"][:7]) for each in task.warnings] == [(kind, f"node {node}:") for node in named]
    assert load(data, local=["0"], encoding=task.encoding, **settings).task.warnings == task.warnings
    assert not load(data, as_is="town", classes=task.encoding["classes"], **settings).task.warnings


def test_a_site_is_told_of_the_classes_that_it_keeps_back(save, tmp_path):
    save("0.csv", **rows(100, y=labels(ill=45, well=52, kuru=3)))
    task = Classify(Setup(("0", "1"), str(tmp_path / "{node}.csv"), label="y"), ClassifyOptions())
    assert "kuru" not in json.dumps(task.survey("0"))
    assert "keeps back the classes with under 10 rows: 'kuru'" in task.notices[-1]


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
        assert run.task.encoding["classes"] == ["gout", "ill", "well"] and not run.task.notices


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
