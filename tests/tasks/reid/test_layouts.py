import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from covey.errors import InputError
from covey.evaluation.trained import Trained
from covey.tasks.reid.layouts import read_site
from support.crowds import crowd, market, portrait, sites

CPU = torch.device("cpu")


def grouping(folder, notices=None):
    """How many images each person has from each camera."""
    counts = Counter((shot.person, shot.camera) for shot in read_site(folder, [] if notices is None else notices))
    return len({person for person, _ in counts}), Counter(counts.values())


@pytest.mark.parametrize(
    "name",
    [
        "{person:04}_c{camera}s1_{shot:06}_00.jpg",
        "{person:04}_C{camera}S1_{shot:06}_00.JPG",
        "{person:04}_c{camera}s1_{shot:06}_00.jpg.jpg",
        "{person:04}/{person:04}_c{camera}s1_{shot:06}_00.jpg",
        "detected/bounding_box_train/{person:04}_c{camera}_{count}.png",
        "campus/{person:04}{count:03}.png",
        "Dataset/P1/cam{camera}/{person:03}_{person:03}{count:02}.png",
        "mask_train_v2/{person:04}/{person:04}_{count:03}_{camera:02}_0303morning_0015_0.jpg",
        "{person:04}{camera:04}{shot:04}.png",
        "person {person}/Camera {camera}/{shot}.png",
        "cam{camera}/é{person}/{shot}.jpeg",
        "all/{person}/shot{shot}_cam{camera}.png",
    ],
)
def test_each_layout_gives_the_same_people_and_cameras(tmp_path, name):
    notices = []
    assert grouping(crowd(tmp_path, range(1, 6), name), notices) == (5, {2: 10})
    assert not notices


def test_cuhk02_numbers_people_afresh_for_each_pair_of_cameras(tmp_path):
    for pair in (1, 2):
        crowd(tmp_path, (1, 2), f"P{pair}/cam{{camera}}/{{person:03}}_{{count}}.png")
    assert grouping(tmp_path) == (4, {2: 8})


@pytest.mark.parametrize("name", ["{person}/img{count}.png", "{person:04}_{count:02}.jpg"])
def test_without_cameras_an_image_is_not_its_own_match_and_the_user_is_told(tmp_path, load, name):
    experiment = load(crowd(tmp_path / "site", range(1, 9), name))
    assert any("not every path names a camera" in notice for notice in experiment.task.notices)
    unseen = experiment.task.read(str(crowd(tmp_path / "other", range(1, 9), name)))
    noise = lambda images: torch.randn(len(images), 64, generator=torch.Generator().manual_seed(0))  # noqa: E731
    assert experiment.task.score(noise, unseen, CPU)["rank1"] < 0.5


def test_litter_junk_and_spare_folders_are_passed_over_and_distractors_stay(tmp_path):
    clean = read_site(market(tmp_path), [])
    for litter in ("bounding_box_train/Thumbs.db", "query/.DS_Store", "query/._0011_c1s1_000000_00.png", "readme.txt"):
        (tmp_path / litter).write_text("not an image")
    for name in ("bounding_box_test/-1_c1s1_000001_00.jpg", "gt_bbox/0001_c1s1_000009_00.jpg", "logo.png"):
        portrait(tmp_path / name, 0)
    portrait(tmp_path / "bounding_box_test/0000_c1s1_000001_00.jpg", 0)
    notices = []
    shots = read_site(tmp_path, notices)
    assert [shot for shot in shots if shot.person] == clean
    assert [(shot.name[-23:-19], shot.part) for shot in shots if not shot.person] == [("0000", "gallery")]
    assert notices == [f"{tmp_path}: passed over 1 images that do not fit the layout, such as logo.png"]


@pytest.mark.parametrize("line", ["{} 0\n", "{} 0\r\n\r\n", "\ufeff{}\t0\n", '"{}";0\n'])
def test_msmt17s_queries_come_from_its_list_and_its_test_people_are_others(tmp_path, line):
    name = "{person:04}/{person:04}_{count:03}_{camera:02}_0113noon_0015_0.jpg"
    crowd(crowd(tmp_path, range(4), f"train/{name}"), range(3), f"test/{name}")
    queries = [name.format(person=person, count=1, camera=1) for person in range(3)]
    (tmp_path / "list_query.txt").write_text("".join(map(line.format, queries)))
    notices = []
    assert Counter(shot.part for shot in read_site(tmp_path, notices)) == {"train": 16, "query": 3, "gallery": 9}
    assert not notices


def test_msmt17s_validation_images_are_not_trained_on(tmp_path):
    name, site = "{person:04}/{person:04}_{count:03}_{camera:02}_0113noon_0015_0.jpg", tmp_path / "MSMT17_V2"
    crowd(crowd(site, range(4), f"mask_train_v2/{name}"), range(3), f"mask_test_v2/{name}")
    listed = [name.format(person=person, count=2, camera=1) for person in range(4)]
    (site / "list_val.txt").write_text("".join(f"{file} 0\n" for file in listed))
    shots = read_site(tmp_path, [])
    assert Counter(shot.part for shot in shots) == {"train": 12, "gallery": 12}
    assert not [shot for shot in shots if shot.part == "train" and shot.name.endswith(tuple(listed))]
    assert len(read_site(tmp_path, [], with_list_val=True)) == 28


def two_sets(folder):
    market(folder / "detected"), market(folder / "labeled")


def two_sites(folder):
    crowd(folder / "a", range(1, 9)), crowd(folder / "b", range(1, 9))


def mixed_layouts(folder):
    market(folder / "a"), crowd(folder / "b", range(1, 4), "{person:04}{count:03}.png")


def overlapping(folder):
    crowd(crowd(folder, "abcd", "train/{person}/{count}.png"), "def", "test/{person}/{count}.png")


def broken(folder):
    (market(folder) / "bounding_box_train/0001_c1s1_000009_00.jpg").write_text("cut short")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: None, "no such folder"),
        (lambda folder: folder.mkdir(), "holds no images"),
        (lambda folder: crowd(folder, [1], shots=9), "only one identity"),
        (lambda folder: crowd(folder, ["ann"], "{person}/{count}.png"), "only one identity"),
        (lambda folder: market(folder, train=[1]), "needs 2 to train on"),
        (lambda folder: crowd(folder, range(1, 9), cameras=[1]), "seen by two cameras"),
        (lambda folder: crowd(folder, range(4), "IMG{person}{count}.png"), "cannot tell whom IMG01.png shows"),
        (two_sets, "more than one set; give one, such as .*detected"),
        (two_sites, "one person by their Market-1501 names, and two by their folders"),
        (mixed_layouts, "12 images, such as b/0001001.png, are not laid out like"),
        (overlapping, "d is among both the training and the test images"),
        (broken, "0001_c1s1_000009_00.jpg: not a readable image"),
    ],
)
def test_a_bad_site_is_refused_with_its_cause(tmp_path, load, make, message):
    make(tmp_path / "site")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "site")


def test_a_query_set_with_no_valid_match_is_an_error(tmp_path, load):
    task = load(market(tmp_path / "site")).task
    other = market(tmp_path / "other")
    for file in other.glob("*/*_c2*"):
        file.unlink()
    with pytest.raises(InputError, match="no query has a valid match"):
        task.read(str(other))


@pytest.mark.parametrize("split", ["iid", "by:camera"])
@pytest.mark.parametrize("seed", range(3))
def test_nobody_who_is_scored_is_trained_on_by_any_node(tmp_path, load, split, seed):
    data = load(crowd(tmp_path, range(1, 61), shots=1), ("0", "1"), split=split, seed=seed).data
    people = lambda part: {shot.person for parts in data.values() for shot in getattr(parts, part).shots}  # noqa: E731
    train, validation, test = map(people, ("train", "validation", "test"))
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (43, 5, 12, 60)
    own = [{shot.camera if split == "by:camera" else shot.person for shot in p.train.shots} for p in data.values()]
    assert not own[0] & own[1]


def test_evaluating_on_a_site_of_the_run_leaves_out_whom_it_trained_on(tmp_path, load):
    experiment = load(site := crowd(tmp_path / "site", range(1, 11)))
    trained = {shot.person for shot in experiment.data["0"].train.shots}
    (tmp_path / "link").symlink_to(site)
    assert {shot.person for shot in experiment.task.read(str(tmp_path / "link")).shots}.isdisjoint(trained)
    assert "left out 8 people on whom the run trained" in experiment.task.notices[-1]
    shutil.rmtree(site)
    assert experiment.task.read(str(crowd(tmp_path / "other", range(1, 11)))).identity_count == 10


def test_the_people_of_a_node_that_was_added_later_are_left_out_too(tmp_path, load, finish, monkeypatch):
    experiment = load(sites(tmp_path, "ab"), nodes=("a", "b"))
    run = finish(experiment, experiment.model.state_dict())
    grown = SimpleNamespace(roster=replace(run.roster().roster, founders=("a",)))
    monkeypatch.setattr(type(run), "roster", lambda *_: grown)
    scored = Trained.load(run).task.read(str(tmp_path / "sites" / "b"))
    assert {shot.person for shot in scored.shots}.isdisjoint(shot.person for shot in experiment.data["b"].train.shots)


def test_images_that_are_decoded_for_each_batch_give_the_same_batches(tmp_path, load):
    runs = load(market(tmp_path)), load(tmp_path, memory_mb=1e-6)
    held, streamed = (list(run.task.batches(run.data["0"].train, 8, torch.Generator().manual_seed(0))) for run in runs)
    torch.testing.assert_close(held, streamed)
