"""Where the head, torso and legs are in each image. A region is left, top, right and bottom, from 0 to 1."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ..common.image_files import size_of
from .keypoints import Sighting, read_keypoints
from .layouts import images_in
from .people import People

PARTS = ("head", "torso", "legs")
BANDS = ((0.0, 0.0, 1.0, 0.2), (0.0, 0.2, 1.0, 0.55), (0.0, 0.55, 1.0, 1.0))
HIDDEN = (0.0, 0.0, 0.0, 0.0)

# COCO's order: 5 joints of the face, then pairs of shoulders, elbows, wrists, hips, knees and ankles.
FACE, SHOULDERS, ARMS, HIPS, SHINS = slice(0, 5), slice(5, 7), slice(7, 11), slice(11, 13), slice(13, 17)
NEEDED = ((FACE,), (SHOULDERS, slice(ARMS.start, HIPS.stop)), (HIPS, SHINS))
"""A part is visible if a joint of each of its groups is."""
MARGINS = ((0.15, 0.08), (0.12, 0.04), (0.15, 0.05))
"""Joints lie inside the body, so a region reaches this far beyond them, across and down."""


def regions_of(pose: np.ndarray, confidence: float) -> list[tuple[float, ...]]:
    """For joints in shares of the image's width and height. A hidden part's region is empty."""
    seen = (pose[:, 2] >= confidence) & (np.abs(pose[:, :2] - 0.5) <= 0.5).all(1)
    regions: list[tuple[float, ...]] = []
    for groups, margin in zip(NEEDED, MARGINS, strict=True):
        points = [pose[group][seen[group], :2] for group in groups]
        if all(map(len, points)):
            joined = np.concatenate(points)
            regions.append(tuple(np.hstack([joined.min(0) - margin, joined.max(0) + margin]).clip(0, 1).tolist()))
        else:
            regions.append(HIDDEN)
    return regions


def is_visible(regions: Tensor) -> Tensor:
    return (regions[..., 2:] > regions[..., :2]).all(-1)


def _main_pose(sighting: Sighting, file: Path) -> np.ndarray:
    """A crop may catch others too, but shows most of its own person."""
    pose = max(sighting.poses, key=lambda pose: pose[:, 2].sum())
    return np.asarray(pose / (*(sighting.size or size_of(file)), 1))


def find_regions(people: People, source: Path | None, confidence: float) -> tuple[Tensor, str]:
    """Each image's three regions, and a line on where they came from. Without a `source`, the site is searched."""
    sightings = read_keypoints(source or people.folder, people.folder, images_in(people.folder))
    own = {row: sightings[shot.name] for row, shot in enumerate(people.shots) if shot.name in sightings}
    regions = torch.tensor(BANDS).repeat(len(people), 1, 1)
    if not own and (source or sightings):
        raise InputError(f"{source or people.folder}: there are no keypoints for any training image in {people.folder}")
    if not own:
        return regions, "there are no keypoints, so the body parts are horizontal bands"
    poses = {row: _main_pose(seen, people.folder / people.shots[row].name) for row, seen in own.items() if seen.poses}
    points = np.concatenate([np.empty((0, 2)), *(pose[pose[:, 2] >= confidence, :2] for pose in poses.values())])
    if len(points) and ((np.abs(points - 0.5) > 0.5).any(1).mean() > 0.5 or points.max() < 0.05):
        raise InputError(
            f"{source or people.folder}: the keypoints do not lie on the images of {people.folder}; "
            "give them in pixels of these very images"
        )
    for row in own:
        regions[row] = torch.tensor(regions_of(poses[row], confidence) if row in poses else HIDDEN)
    shares = is_visible(regions[list(own)]).float().mean(0).tolist()
    visible = ", ".join(f"{part} in {share:.0%}" for part, share in zip(PARTS, shares, strict=True))
    rest = f"; the other {len(people) - len(own)} get horizontal bands" * (len(own) < len(people))
    return regions, f"body parts come from the keypoints of {len(own)} images ({visible}){rest}"
