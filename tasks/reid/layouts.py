"""Works out from the paths in a site's folder whom each image shows, which camera took it, and which part it is in."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ...errors import InputError
from ..common.image_files import files_under, is_image

Part = Literal["train", "query", "gallery"]

PART_FOLDERS: dict[str, Part] = {
    **dict.fromkeys(("bounding_box_train", "mask_train_v2", "train", "training", "val", "validation"), "train"),
    **dict.fromkeys(("query", "queries", "probe"), "query"),
    **dict.fromkeys(("bounding_box_test", "mask_test_v2", "test", "testing", "gallery"), "gallery"),
}
SPARE_FOLDERS = {"gt_bbox", "gt_query", "multi-query", "train_all"}
"""Copies of a Market-1501 image that are no part of its protocol."""
JUNK = {"-1", "junk"}
MAX_IMAGES = 5_000_000
MOST_STRAYS = 5
"""Images that fit no layout are passed over up to this number, or a twentieth of the site."""

NUMBER_FIRST = re.compile(r"(-1|\d{1,5})_")
CAMERA_FOLDER = re.compile(r"(?:c|cam|camera)[-_ ]?(\d+)|cam(?:era)?[-_ ]([a-z])", re.IGNORECASE)
CAMERA_IN_NAME = re.compile(r"(?<![a-z0-9])(?:c|cam|camera)[-_ ]?(\d{1,3})(?![0-9])(?:s\d|[^a-z]|$)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Shot:
    """One image."""

    name: str
    """Its path within the site."""
    person: str | None
    """None for a distractor, which shows nobody."""
    camera: str | None
    part: Part | None


@dataclass(frozen=True)
class Naming:
    """A published set's way of putting identity and camera into the path."""

    title: str
    pattern: str
    camera: Callable[[re.Match[str]], str] = lambda match: str(int(match["camera"]))


MSMT17 = Naming("MSMT17", r"(?P<person>\d+)_\d+_(?P<camera>\d+)_\d{4}(morning|noon|afternoon)")
MARKET = Naming("Market-1501", r"(?P<person>-1|\d+)_c(?P<camera>\d+)")
CUHK02 = Naming("CUHK02", r"(?P<pair>p\d+)/cam(?P<camera>\d+)/(?P<person>\d+)_", lambda m: m["pair"] + m["camera"])
NAMINGS = (
    CUHK02,
    MSMT17,
    MARKET,
    Naming("CUHK01", r"(?P<person>\d{4})00(?P<camera>[1-4])\.", lambda match: str((int(match["camera"]) - 1) // 2)),
    Naming("WARD", r"(?P<person>\d{4})(?P<camera>000[1-9])\d{4}\."),
)


def images_in(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder; give a folder of images of people, unpacked")
    names = []
    for name in filter(is_image, files_under(folder)):
        if SPARE_FOLDERS.isdisjoint(name.lower().split("/")):
            names.append(name)
        if len(names) > MAX_IMAGES:
            raise InputError(f"{folder}: holds more than {MAX_IMAGES} images; divide it among more nodes")
    if not names:
        raise InputError(f"{folder}: holds no images")
    return sorted(names)


def place_of(name: str) -> tuple[str, Part | None, list[str]]:
    """The folders above an image's part, that part, and the folders below it."""
    folders = name.split("/")[:-1]
    for depth in reversed(range(len(folders))):
        if part := PART_FOLDERS.get(folders[depth].lower()):
            above = [folder for folder in folders[:depth] if folder.lower() not in PART_FOLDERS]
            return "/".join(above), part, folders[depth + 1 :]
    return "", None, folders


def _owner(name: str) -> str:
    """The folders that can stand for an identity."""
    return "/".join(folder for folder in place_of(name)[2] if not CAMERA_FOLDER.fullmatch(folder))


def _by_naming(folder: Path, names: Sequence[str], naming: Naming) -> list[Shot]:
    pattern = re.compile(rf"(?:^|/){naming.pattern}[^/]*$", re.IGNORECASE)
    matches = [(name, match) for name in names if (match := pattern.search(name))]
    if 2 * len(matches) <= len(names):
        return []
    shots = []
    first_seen: dict[tuple[Part | None, str], str] = {}
    for name, match in matches:
        person, part = match.groupdict().get("pair", "").lower() + str(int(match["person"])), place_of(name)[1]
        is_distractor = naming is MARKET and person == "0" and part != "query"
        shots.append(Shot(name, None if is_distractor else person, naming.camera(match), part))
        if _owner(other := first_seen.setdefault((part, person), name)) != _owner(name) and person not in JUNK:
            raise InputError(
                f"{folder}: {other} and {name} show one person by their {naming.title} names, and two by their "
                "folders; give each site's own folder, as in 'sites/{node}', or rename the files"
            )
    if any(shot.person == "0" for shot in shots):  # a set that asks for person 0 has no distractors of that name
        return [shot if shot.person else replace(shot, person="0") for shot in shots]
    return shots


def _by_folders(folder: Path, names: Sequence[str]) -> list[Shot]:
    shots = []
    for name in names:
        _, part, below = place_of(name)
        cameras = [*map(CAMERA_FOLDER.fullmatch, below), CAMERA_IN_NAME.search(Path(name).stem)]
        camera = next((match[match.lastindex or 0].lower().lstrip("0") or "0" for match in cameras if match), None)
        numbered = NUMBER_FIRST.match(posixpath.basename(name))
        if person := _owner(name) or (numbered and str(int(numbered[1]))):
            shots.append(Shot(name, "-1" if posixpath.basename(person).lower() in JUNK else person, camera, part))
    if 2 * len(shots) <= len(names):
        raise InputError(
            f"{folder}: cannot tell whom {names[0]} shows; put each person's images in a folder of their own, or "
            "name them PERSON_cCAMERA_ANYTHING.jpg, as in 0007_c2_001.jpg"
        )
    return shots


def _listed(folder: Path, shots: list[Shot], file: str, part: Part) -> set[Shot]:
    """The images of that part that one of MSMT17's lists names."""
    listing = folder / place_of(shots[0].name)[0] / file
    if not listing.exists():
        return set()
    lines = listing.read_text(encoding="utf-8-sig", errors="replace").lower()
    names = set(re.findall(r"[^\s/\\\",;]+\.(?:jpe?g|png)", lines))
    return {shot for shot in shots if shot.part == part and Path(shot.name).name.lower() in names}


def _as_listed(folder: Path, shots: list[Shot], notices: list[str], with_list_val: bool) -> list[Shot]:
    """MSMT17 keeps its queries among the gallery, and its validation images among those for training.

    Its protocol does not train on the latter. They show the people who are trained on, so they validate nothing here.
    """
    queries = _listed(folder, shots, "list_query.txt", "gallery")
    if spare := set() if with_list_val else _listed(folder, shots, "list_val.txt", "train"):
        notices.append(f"{folder}: the {len(spare)} images of list_val.txt are not trained on")
    return [replace(shot, part="query") if shot in queries else shot for shot in shots if shot not in spare]


def _check_parts(folder: Path, shots: Sequence[Shot], notices: list[str], renumbers: bool) -> None:
    if len(sets := sorted({place_of(shot.name)[0] for shot in shots if shot.part})) > 1:
        raise InputError(f"{folder}: holds more than one set; give one, such as {folder / (sets[0] or sets[1])}")
    trained = {shot.person for shot in shots if shot.part == "train"}
    both = sorted({shot.person for shot in shots if shot.part != "train" and shot.person and shot.person in trained})
    if named := [person for person in both if not person.isdigit()]:
        raise InputError(f"{folder}: {named[0]} is among both the training and the test images; keep them in one")
    if both and not renumbers:
        notices.append(f"{folder}: {len(both)} numbers are in both training and test; they are taken as other people")


def read_site(folder: Path, notices: list[str], with_list_val: bool = False) -> list[Shot]:
    """Every image but the junk, in the order of their paths. Either all have a part, or none has.

    `with_list_val` is for runs that began by training on MSMT17's validation images, and must go on doing so.
    """
    names = images_in(folder)
    readings = ((naming, _by_naming(folder, names, naming)) for naming in NAMINGS)
    naming, shots = next((reading for reading in readings if reading[1]), None) or (None, _by_folders(folder, names))
    if 2 * sum(shot.part is not None for shot in shots) > len(shots):
        shots = [shot for shot in shots if shot.part]
    else:
        shots = [replace(shot, part=None) for shot in shots]
    if strays := sorted(set(names) - {shot.name for shot in shots}):
        if len(strays) > max(MOST_STRAYS, len(names) // 20):
            raise InputError(
                f"{folder}: {len(strays)} images, such as {strays[0]}, are not laid out like {shots[0].name}; move "
                "them away, or give each site's own folder, as in 'sites/{node}'"
            )
        notices.append(f"{folder}: passed over {len(strays)} images that do not fit the layout, such as {strays[0]}")
    shots = [shot for shot in _as_listed(folder, shots, notices, with_list_val) if shot.person not in JUNK]
    _check_parts(folder, shots, notices, renumbers=naming is MSMT17)
    if any(shot.camera is None for shot in shots):
        notices.append(f"{folder}: not every path names a camera, so matches from the query's own camera count too")
    return shots
