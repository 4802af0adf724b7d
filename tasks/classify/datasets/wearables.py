"""Parsers of the activity-recognition sets. Each gives `x`, `y`, `subject`, and perhaps `recording`."""

import io
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import numpy as np

from ..pool import Array
from .downloads import members, unpickle_arrays

WATCH_FILE = Path(__file__).parents[1] / "embedded" / "watch.npz"
WATCH_CLASSES = ["pendulum", "abduction", "forward elevation", "internal rotation", "external rotation"]
WATCH_CLASSES += ["trapezius extension", "upright row"]
HAR_CLASSES = ["WALKING", "WALKING_UPSTAIRS", "WALKING_DOWNSTAIRS", "SITTING", "STANDING", "LAYING"]
HAPT_CLASSES = [
    *HAR_CLASSES,
    "STAND_TO_SIT",
    "SIT_TO_STAND",
    "SIT_TO_LIE",
    "LIE_TO_SIT",
    "STAND_TO_LIE",
    "LIE_TO_STAND",
]
PAMAP2_ACTIVITIES = {
    1: "lying",
    2: "sitting",
    3: "standing",
    4: "walking",
    5: "running",
    6: "cycling",
    7: "Nordic walking",
    12: "ascending stairs",
    13: "descending stairs",
    16: "vacuum cleaning",
    17: "ironing",
    24: "rope jumping",
}
DALIA_CLASSES = ["sitting", "stairs", "table soccer", "cycling", "driving", "lunch", "walking", "working"]

Stretch = tuple[Array, int, int, int]
"""The readings of one activity as time by channel, with their class, subject and recording."""


def _windows(stretches: Iterable[Stretch], length: int) -> dict[str, Array]:
    """Windows as channel by time, each of which shares half its readings with the next."""
    windows, facts = [], []
    for readings, *fact in stretches:
        for start in range(0, len(readings) - length + 1, length // 2):
            windows.append(readings[start : start + length].T)
            facts.append(fact)
    if not windows:
        raise ValueError("it holds no recording of a known activity")
    y, subject, recording = np.array(facts, np.int64).T
    return {"x": np.array(windows, np.float32), "y": y, "subject": subject, "recording": recording}


def _stretches(readings: Array, activities: Array, known: list[int], subject: int) -> list[Stretch]:
    starts = [0, *(np.flatnonzero(np.diff(activities)) + 1)]
    return [
        (piece.astype(np.float32), known.index(activities[start]), subject, subject)
        for start, piece in zip(starts, np.split(readings, starts[1:]), strict=True)
        if activities[start] in known
    ]


def _numbers(name: str, content: bytes, columns: int) -> Array:
    try:
        table = np.loadtxt(io.BytesIO(content), np.float32, ndmin=2)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if table.shape[1] != columns:
        raise ValueError(f"{name} has {table.shape[1]} columns, not {columns}")
    return table


def _by_name(path: Path, pattern: str) -> dict[str, bytes]:
    return {PurePosixPath(name).name.lower(): content for name, content in members(path, pattern)}


def _subject_in(name: str) -> int:
    return int(re.findall(r"\d+", name)[-1])


def parse_watch(path: Path) -> dict[str, Array]:
    with np.load(path, allow_pickle=False) as file:
        recordings = np.split(file["readings"], file["lengths"].cumsum()[:-1])
        return _windows(zip(recordings, file["exercise"], file["subject"], range(len(recordings)), strict=True), 100)


def parse_uci_har(path: Path) -> dict[str, Array]:
    files = _by_name(path, r"(x|y|subject)_(train|test)\.txt")

    def joined(kind: str, columns: int) -> Array:
        return np.concatenate(
            [_numbers(name, files[name], columns) for name in (f"{kind}_train.txt", f"{kind}_test.txt")]
        )

    subject = joined("subject", 1)[:, 0].astype(np.int64)
    return {
        "x": joined("x", 561),
        "y": joined("y", 1)[:, 0].astype(np.int64) - 1,
        "subject": subject,
        "recording": subject,
    }


def parse_hapt(path: Path) -> dict[str, Array]:
    files = _by_name(path, r"labels\.txt|(acc|gyro)_exp\d+_user\d+\.txt")
    labels = _numbers("labels.txt", files["labels.txt"], 5).astype(np.int64)
    stretches = []
    for experiment, subject in np.unique(labels[:, :2], axis=0):
        names = [f"{sensor}_exp{experiment:02}_user{subject:02}.txt" for sensor in ("acc", "gyro")]
        readings = np.hstack([_numbers(name, files[name], 3) for name in names])
        for activity, first, last in labels[labels[:, 0] == experiment, 2:]:
            stretches.append((readings[first - 1 : last], activity - 1, subject, subject))
    return _windows(stretches, 128)


def _hold_last(name: str, readings: Array) -> Array:
    """Fills each gap with the reading before it, and a gap at the start with the first reading."""
    known = ~np.isnan(readings)
    if not known.any(0).all():
        raise ValueError(f"{name} has a column with no readings")
    rows = np.where(known, np.arange(len(readings))[:, None], known.argmax(0))
    return np.take_along_axis(readings, np.maximum.accumulate(rows), 0)


def parse_pamap2(path: Path) -> dict[str, Array]:
    # Heart rate, then each sensor's 17 columns without the four of orientation, which are invalid.
    channels = [2, *(first + offset for first in (3, 20, 37) for offset in range(13))]
    stretches = []
    for name, content in members(path, r"(?<!optional/)subject\d+\.dat"):
        table = _numbers(name, content, 54)
        readings = _hold_last(name, table[:, channels])
        stretches += _stretches(readings, table[:, 1], list(PAMAP2_ACTIVITIES), _subject_in(name))
    return _windows(sorted(stretches, key=lambda stretch: stretch[2]), 100)


def parse_ppg_dalia(path: Path) -> dict[str, Array]:
    stretches = []
    for name, content in members(path, r"S\d+\.pkl"):
        record = unpickle_arrays(content)
        wrist, activities = record["signal"]["wrist"], record["activity"].ravel()
        # Each signal is averaged down to the 4 Hz of the labels.
        steps = {"ACC": 8, "BVP": 16, "EDA": 1, "TEMP": 1}
        length = min(len(activities), *(len(wrist[signal]) // step for signal, step in steps.items()))
        signals = [wrist[signal][: length * step].reshape(length, step, -1).mean(1) for signal, step in steps.items()]
        stretches += _stretches(np.hstack(signals), activities[:length], list(range(1, 9)), _subject_in(name))
    return _windows(sorted(stretches, key=lambda stretch: stretch[2]), 32)
