import shutil
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from covey.errors import InputError
from covey.tasks.classify.formats import images
from covey.tasks.common.batching.batches import take
from covey.tasks.common.image_files import pixels_of


def paint(folder, colours=("red", "blue")):
    for colour in colours:
        (folder / colour).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (9 + number, 12), colour).save(folder / colour / f"{number}.PNG")
    return folder


def test_a_set_too_large_to_hold_gives_the_same_batches_without_decoding_again(load, tmp_path, monkeypatch):
    held = load(paint(tmp_path)).data["0"].train
    monkeypatch.setattr(images, "MOST_BYTES_HELD", 0)
    streamed = load(tmp_path).data["0"].train
    shutil.rmtree(tmp_path)
    assert isinstance(held, TensorDataset)
    assert not isinstance(streamed, TensorDataset)
    inputs, targets = take(streamed, torch.arange(7))
    assert torch.equal(inputs, held.tensors[0])
    assert torch.equal(inputs[:, 0, 0, 0], targets.float())  # the second class is red


def test_a_large_set_with_nowhere_to_go_says_what_to_set(load, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MOST_BYTES_HELD", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(InputError, match=r"gone: cannot hold the decoded images.*set TMPDIR"):
        load(paint(tmp_path))


@pytest.mark.parametrize("parts", [("train", "Test"), ("training_set", "test_set"), ("seg_train", "seg_val")])
def test_a_published_sets_parts_are_not_taken_for_classes(load, tmp_path, parts):
    for part in parts:
        paint(tmp_path / part)
    assert load(tmp_path).task.encoding["classes"] == ["blue", "red"]


def test_scores_on_a_test_folder_that_was_pooled_with_the_rest_are_said_not_to_be_held_out(load, tmp_path):
    for part in ("train", "test"):
        paint(tmp_path / "set" / part)
    for trained_on, warned in (("set", True), ("set/train", False)):
        task = load(tmp_path / trained_on).task
        task.read(str(tmp_path / "set" / "test"))
        assert any("not held-out" in notice for notice in task.notices) == warned


def test_a_test_folder_without_classes_is_refused(load, tmp_path):
    paint(tmp_path / "train")
    paint(tmp_path, ["red"]).joinpath("red").rename(tmp_path / "test")
    with pytest.raises(InputError, match=r"test/0\.PNG: lies outside the class folders"):
        load(tmp_path)


def test_with_folders_in_folders_a_notice_says_which_are_the_classes(load, tmp_path):
    for top in ("car", "train"):
        paint(tmp_path / top)
    assert "the classes are 'car', 'train'" in load(tmp_path).task.notices[0]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_strokes_on_a_clear_ground_stay_visible(tmp_path, mode):
    drawing = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    drawing.putpixel((1, 0), (0, 0, 0, 255))
    drawing.convert(mode).save(tmp_path / "digit.png")
    assert pixels_of(tmp_path / "digit.png", "digit", [1, 4, 4])[0, 0].tolist() == [255, 0, 255, 255]


def test_sites_with_different_classes_agree(load, tmp_path):
    paint(tmp_path / "0")
    paint(tmp_path / "1" / "train", ["green", "red"])
    run = load(tmp_path / "{node}", image_size=8, grey=True)
    assert (run.task.encoding["classes"], run.task.encoding["shape"]) == (["blue", "green", "red"], [1, 8, 8])
    assert set(run.data["1"].train.tensors[1].tolist()) == {1, 2}


@pytest.mark.parametrize("held", [0, 2**30])
def test_an_unreadable_image_is_named_before_training(load, tmp_path, monkeypatch, held):
    monkeypatch.setattr(images, "MOST_BYTES_HELD", held)
    broken = paint(tmp_path) / "red" / "3.PNG"
    broken.write_bytes(broken.read_bytes()[:50])
    with pytest.raises(InputError, match=r"red/3\.PNG: not a readable image"):
        load(tmp_path)


def test_litter_and_link_loops_are_passed_over(load, tmp_path):
    paint(tmp_path)
    for name in ("._0.PNG", "Thumbs.db", "notes.txt"):
        (tmp_path / "red" / name).write_text("litter")
    (tmp_path / "red" / "loop").symlink_to(tmp_path)
    run = load(tmp_path, nodes=1)
    assert len(run.data["0"].train) == 14
    assert run.task.notices == [f"{tmp_path}: passed over what is not an image (1 file): 'red/notes.txt'"]


def test_sixteen_bit_images_keep_their_range(tmp_path):
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "scan.png")
    assert pixels_of(tmp_path / "scan.png", "scan", [1, 4, 4]).max() == 128


def test_predictions_name_the_files_of_a_flat_folder_or_one_image(load, tmp_path):
    run, out = load(paint(tmp_path / "set")), tmp_path / "out.csv"
    for source, count in (("red", 10), ("red/0.PNG", 1)):
        path = str(tmp_path / "set" / source)
        assert run.task.predict(run.model, path, out, torch.device("cpu"), run.strategy.explain) == count
        assert [line.split(",")[0] for line in out.read_text().splitlines()[:2]] == ["file", "0.PNG"]
