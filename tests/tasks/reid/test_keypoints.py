import json

import pytest
import torch

from covey.errors import InputError
from covey.tasks.reid.regions import BANDS, is_visible
from support.crowds import crowd, market, pose

UPRIGHT = [[0.225, 0.01375, 0.775, 0.17375], [0.255, 0.17875, 0.745, 0.6025], [0.225, 0.5125, 0.775, 0.9875]]
BYSTANDER = [value for _ in range(17) for value in (1, 1, 0.4)]


def names(site):
    return sorted(file.relative_to(site).as_posix() for file in site.glob("bounding_box_train/*.png"))


def coco(files, joints, **size):
    images = [{"id": number, "file_name": name, **size} for number, name in enumerate(files)]
    return json.dumps({"images": images, "annotations": [{"image_id": i["id"], "keypoints": joints} for i in images]})


def as_coco(site):
    (site / "keypoints.json").write_text(coco(names(site), pose(flag=2)))


def as_coco_from_windows_for_larger_copies(site):
    files = ["D:\\Data\\" + name.upper().replace("/", "\\") for name in names(site)]
    joints = [value * (1 if place % 3 == 2 else 4) for place, value in enumerate(pose())]
    (site / "Keypoints.JSON").write_text(coco(files, joints, width=64, height=128), encoding="utf-8-sig")


def as_coco_results(site):
    nested = torch.tensor(pose()).view(17, 3).tolist()
    found = [{"image_id": name.split("/")[1], "keypoints": k} for name in names(site) for k in (BYSTANDER, nested)]
    (site.parent / "poses-0.json").write_text(json.dumps(found))
    return str(site.parent / "poses-{node}.json")


def as_pifpaf_beside_the_images(site):
    for name in names(site):
        found = [{"keypoints": joints, "score": 0.5, "category_id": 1} for joints in (pose(), BYSTANDER)]
        (site / f"{name}.predictions.json").write_text(json.dumps(found))


def as_pifpaf_in_a_folder(site):
    (site / "poses").mkdir()
    for name in names(site):
        (site / "poses" / f"{name.split('/')[1]}.predictions.json").write_text(json.dumps([{"keypoints": pose()}]))
    return "poses"


@pytest.fixture
def site(tmp_path):
    return market(tmp_path / "site")


@pytest.fixture
def regions(site, load):
    def regions(keypoints=None):
        experiment = load(site, method="fedarks", keypoints=keypoints or "")
        return experiment.data["0"].train.regions, experiment.task.notices[-1]

    return regions


@pytest.mark.parametrize(
    "write",
    [
        as_coco,
        as_coco_from_windows_for_larger_copies,
        as_coco_results,
        as_pifpaf_beside_the_images,
        as_pifpaf_in_a_folder,
    ],
)
def test_every_form_of_keypoints_gives_the_same_regions(site, regions, write):
    found, notice = regions(write(site))
    torch.testing.assert_close(found, torch.tensor(UPRIGHT).expand(32, 3, 4))
    assert "the keypoints of 32 images (head in 100%, torso in 100%, legs in 100%)" in notice


def test_without_keypoints_the_parts_are_bands_and_the_run_says_so(regions):
    found, notice = regions()
    assert torch.equal(found, torch.tensor(BANDS).expand(32, 3, 4)) and "horizontal bands" in notice


@pytest.mark.parametrize(
    ("joints", "visible"),
    [
        (pose(hidden=range(13, 17)), [True, True, False]),
        (pose(hidden=range(5)), [False, True, True]),
        ([*pose()[:39], *[None, float("nan"), 0.9] * 4], [True, True, False]),
        (pose(flag=0.1), [False] * 3),
        (
            [1 if place % 3 == 2 and place < 15 else value for place, value in enumerate(pose(flag=2))],
            [False, True, True],
        ),
        (pose(flag=1), [True] * 3),
        ([], [False] * 3),
    ],
)
def test_hidden_parts_are_left_out(site, regions, joints, visible):
    (site / "keypoints.json").write_text(coco(names(site), joints))
    assert is_visible(regions()[0]).tolist() == [visible] * 32


def test_images_that_the_file_does_not_list_get_bands_and_are_counted(site, regions):
    (site / "keypoints.json").write_text(coco(names(site)[:30], pose()))
    found, notice = regions()
    assert (found == torch.tensor(BANDS)).flatten(1).all(1).sum() == 2 and "the other 2 get horizontal bands" in notice


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda files: coco(["x.png", "y.png", files[0]], pose()), "for other images: 2 of 3, such as x.png"),
        (lambda files: coco(["query/0011_c1s1_000000_00.png"], pose()), "no keypoints for any training image"),
        (lambda files: coco(files, [30 * value for value in pose()]), "do not lie on the images"),
        (lambda files: coco(files, [value / 32 for value in pose(flag=32)]), "give them in pixels"),
        (lambda files: coco(files, pose()[:42]), "a pose has 42 numbers"),
        (lambda files: json.dumps([{"image_id": 7, "keypoints": pose()}]), "image_id 7 names no file"),
        (lambda files: coco(files, pose())[:-9], "not keypoints in the JSON"),
        (lambda files: '{"people": []}', "missing required field `images`"),
        (lambda files: '[{"x":' + "[" * 100_000, "not keypoints in the JSON"),
    ],
)
def test_a_bad_keypoint_file_is_refused_with_its_cause(site, regions, content, message):
    (site / "keypoints.json").write_text(content(names(site)))
    with pytest.raises(InputError, match=message):
        regions()


def test_a_missing_file_and_an_ambiguous_name_are_refused(tmp_path, load):
    site = crowd(tmp_path, "abcdef", "{person}/{count}.png")
    with pytest.raises(InputError, match=r"poses\.json: No such file"):
        load(site, method="fedarks", keypoints="poses.json")
    (site / "keypoints.json").write_text(coco(["1.png"], pose()))
    with pytest.raises(InputError, match=r"1\.png may be a/1\.png or b/1\.png"):
        load(site, method="fedarks")
