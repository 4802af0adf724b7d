"""Partitions a site's identities among nodes and their three parts. Nobody is in two parts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...seeds import derive_seed
from ...settings import SettingError
from .layouts import Shot

SPLITS = ("iid", "by:camera")
TEST_SHARE, VALIDATION_SHARE = 0.2, 0.1
LEAST_PEOPLE = 2
"""One person cannot be told from anybody, in training or in a test."""
MOST_SHOTS_SCORED = 8

People = list[list[Shot]]


class Shots(NamedTuple):
    train: list[Shot]
    validation: list[Shot]
    test: list[Shot]


def _people(shots: Iterable[Shot], seed: int) -> People:
    """Each person's images, with the people in a seeded order that a newcomer does not upset."""
    found = defaultdict(list)
    for shot in shots:
        if shot.person is not None:
            found[shot.person].append(shot)
    return [found[person] for person in sorted(found, key=lambda person: derive_seed(seed, person))]


def _flat(people: People) -> list[Shot]:
    return [shot for shots in people for shot in shots]


def _is_findable(shots: Sequence[Shot]) -> bool:
    return len({shot.camera or shot.name for shot in shots}) > 1


def _hold(people: People, count: int) -> tuple[People, People]:
    """The people to keep, and up to `count` to hold out, of whom more than one camera has an image."""
    held = set([place for place, shots in enumerate(people) if _is_findable(shots)][:count])
    return [shots for place, shots in enumerate(people) if place not in held], [people[n] for n in sorted(held)]


def _divide(shots: Sequence[Shot], nodes: int, seed: int) -> tuple[People, People, People]:
    kept = _people((shot for shot in shots if shot.part in (None, "train")), seed)
    test = _people((shot for shot in shots if shot.part in ("query", "gallery")), seed)
    least = LEAST_PEOPLE * nodes
    if not test:
        kept, test = _hold(kept, max(least, round(TEST_SHARE * len(kept))))
    spare = round(VALIDATION_SHARE * len(kept))
    return *_hold(kept, spare if spare >= least else 0), test


def partition(folder: Path, shots: Sequence[Shot], split: str, nodes: int, seed: int) -> list[Shots]:
    """A site's own test folders are kept to. Without them, a fifth of the people are held out."""
    if split not in SPLITS:
        raise SettingError("split", f"people are split by {' or '.join(SPLITS)}, not {split!r}")
    train, validation, test = _divide(shots, nodes, seed)
    test = [person for person in test if _is_findable(person)]
    trained = [_flat(train[node::nodes]) for node in range(nodes)]
    if split == "by:camera":
        cameras = sorted({shot.camera for shot in _flat(train) if shot.camera})
        if len(cameras) < nodes or any(shot.camera is None for shot in shots):
            raise SettingError("split", f"{folder} needs a camera in every path, and one or more for each node")
        trained = [[shot for shot in _flat(train) if shot.camera in cameras[node::nodes]] for node in range(nodes)]
    if min(len({shot.person for shot in own}) for own in trained) < LEAST_PEOPLE or len(test) < LEAST_PEOPLE * nodes:
        everyone = len(_people(shots, seed))
        raise InputError(
            f"{folder} has {'only one identity' if everyone == 1 else f'{everyone} identities'}"
            f"{f' for {nodes} nodes' * (nodes > 1)}; a node needs {LEAST_PEOPLE} to train on, and {LEAST_PEOPLE} more "
            "to hold out who were each seen by two cameras"
        )
    return [Shots(trained[n], _flat(validation[n::nodes]), _flat(test[n::nodes])) for n in range(nodes)]


def with_queries(shots: Sequence[Shot]) -> list[Shot]:
    """The images to score. Unless the site names its queries, each person's first image from each camera is one."""
    held = [shot for shot in shots if shot.part in ("query", "gallery")] or shots
    if any(shot.part == "query" for shot in held):
        return list(held)
    firsts = {(shot.person, shot.camera): shot for shot in reversed(held) if shot.person is not None}
    return [replace(shot, part="query") for shot in reversed(firsts.values())] + [
        replace(shot, part="gallery") for shot in held
    ]


def sample(shots: Sequence[Shot], most: int) -> list[Shot]:
    """About `most` images to score in every round: of the first people, from as many cameras as saw them."""
    by_person: dict[str | None, dict[str | None, list[Shot]]] = defaultdict(lambda: defaultdict(list))
    for shot in shots:
        by_person[shot.person][shot.camera].append(replace(shot, part=None))
    chosen: list[Shot] = []
    for count, cameras in enumerate(by_person.values()):
        if len(chosen) >= most and count >= LEAST_PEOPLE:
            break
        in_turn = sorted((turn, place) for place, own in enumerate(cameras.values()) for turn in range(len(own)))
        chosen += [list(cameras.values())[place][turn] for turn, place in in_turn[:MOST_SHOTS_SCORED]]
    return with_queries(chosen)
