"""Reads pose keypoints, in OpenPifPaf's JSON or COCO's, and matches them to a site's images."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from ...errors import InputError
from ..common.image_files import files_under

JOINTS = 17
PIFPAF_SUFFIX = ".predictions.json"
USUAL_NAME = "keypoints.json"
MAX_BYTES = 2**30


class _Pose(msgspec.Struct):
    keypoints: list[float | list[float | None] | None] = []
    image_id: int | str | None = None


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Coco(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Pose]


@dataclass
class Sighting:
    """What a file says of one image."""

    name: str
    size: tuple[float, float] | None = None
    """The width and height that the points refer to, if the file says."""
    poses: list[np.ndarray] = field(default_factory=list)
    """Each person's joints: x and y in pixels, and a confidence."""


def _decode(file: Path) -> _Coco | list[_Pose]:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise InputError(f"{file}: it is over {MAX_BYTES >> 30} GiB; give a file for this site's images alone")
        written = json.loads(file.read_bytes())
        found: _Coco | list[_Pose] = msgspec.convert(written, _Coco | list[_Pose], strict=False)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{file}: not keypoints in the JSON of COCO or OpenPifPaf ({error})") from None
    return found


def _joints(file: Path, pose: _Pose) -> np.ndarray:
    numbers = np.hstack([np.array(entry, float) for entry in pose.keypoints])
    if len(numbers) != 3 * JOINTS:
        raise InputError(f"{file}: a pose has {len(numbers)} numbers; give x, y and confidence for COCO's 17 joints")
    joints = numbers.reshape(JOINTS, 3)
    joints[~np.isfinite(joints).all(1)] = 0  # null and NaN stand for a joint that was not found
    return joints


def _read_file(file: Path, name: str) -> list[Sighting]:
    found = _decode(file)
    sightings: dict[str, Sighting] = {}
    if isinstance(found, _Coco):
        for image in found.images:
            size = (image.width, image.height) if image.width and image.height else None
            sightings[str(image.id)] = Sighting(image.file_name, size)
    elif name.lower().endswith(PIFPAF_SUFFIX):
        sightings["None"] = Sighting(name[: -len(PIFPAF_SUFFIX)])
    else:
        sightings = {pose.image_id: Sighting(pose.image_id) for pose in found if isinstance(pose.image_id, str)}
    for pose in found.annotations if isinstance(found, _Coco) else found:
        if str(pose.image_id) not in sightings:
            raise InputError(f"{file}: image_id {pose.image_id!r} names no file; list the files under `images`")
        if pose.keypoints:
            sightings[str(pose.image_id)].poses.append(_joints(file, pose))
    poses = [pose for sighting in sightings.values() for pose in sighting.poses]
    flags = {flag for pose in poses for flag in pose[:, 2].tolist()}
    if 2 in flags and flags <= {0, 1, 2}:  # COCO's labels, in which 1 is a joint that is there but hidden
        for joints in poses:
            joints[:, 2] = joints[:, 2] == 2
    return list(sightings.values())


def _read(source: Path) -> Iterator[Sighting]:
    if not source.is_dir():
        yield from _read_file(source, source.name)
        return
    for name in sorted(files_under(source)):
        if name.lower().endswith(PIFPAF_SUFFIX) or name.lower() == USUAL_NAME:
            yield from _read_file(source / name, name)


def read_keypoints(source: Path, site: Path, names: Sequence[str]) -> dict[str, Sighting]:
    """By the site's name for the image. A file may name an image by any ending of its path that no other has."""
    by_ending = defaultdict(list)
    for name in names:
        pieces = name.lower().split("/")
        for depth in range(len(pieces)):
            by_ending["/".join(pieces[depth:])].append(name)
    matched, unmatched = {}, []
    for sighting in _read(source):
        pieces = sighting.name.replace("\\", "/").lower().split("/")
        endings = ("/".join(pieces[depth:]) for depth in range(len(pieces)))
        match next((by_ending[ending] for ending in endings if ending in by_ending), []):
            case []:
                unmatched.append(sighting.name)
            case [name]:
                matched[name] = sighting
            case [first, second, *_]:
                raise InputError(f"{source}: {sighting.name} may be {first} or {second}; give paths within the site")
    if len(unmatched) > len(matched):
        raise InputError(
            f"{source}: these keypoints are for other images: {len(unmatched)} of {len(unmatched) + len(matched)}, "
            f"such as {unmatched[0]}, are not in {site}"
        )
    return matched
