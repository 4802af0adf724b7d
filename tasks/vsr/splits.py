"""Partitions footage among nodes and their three parts: by whole clips if there are enough, or else by time."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

from ...errors import InputError
from ...settings import SettingError
from .library import Footage

SPLITS = ("blocks", "iid", "by:folder")
TEST_SHARE, VALIDATION_SHARE = 0.2, 0.125
"""The second is a share of what the first leaves, which makes 70/10/20."""

Item = TypeVar("Item")


@dataclass(frozen=True)
class Span:
    footage: Footage
    numbers: range

    def cut(self, count: int) -> list["Span"]:
        return [Span(self.footage, range(piece[0], piece[-1] + 1)) for piece in _blocks(self.numbers, count)]


class Spans(NamedTuple):
    train: list[Span]
    validation: list[Span]
    test: list[Span]


def _blocks(items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    return [items[start:stop] for start, stop in pairwise(len(items) * place // count for place in range(count + 1))]


def _too_short(footage: Footage, needed: int, why: str) -> InputError:
    clip = footage.high
    return InputError(
        f"{clip.path} is too short: it has {clip.length} frames, and {why} takes {needed}; "
        "use a longer clip, or lower vsr.frames"
    )


def _draw(spans: list[Span], share: float, chance: random.Random) -> tuple[list[Span], list[Span]]:
    held = chance.sample(spans, max(1, round(share * len(spans))))
    return [span for span in spans if span not in held], held


def _with_validation(kept: list[Span], test: list[Span], frames: int, chance: random.Random) -> Spans:
    if len(kept) >= 6:
        return Spans(*_draw(kept, VALIDATION_SHARE, chance), test)
    parts = Spans([], [], test)
    for span in kept:
        held = max(frames, round(VALIDATION_SHARE * len(span.numbers)))
        if len(span.numbers) > held + frames:
            parts.validation.append(Span(span.footage, span.numbers[-held:]))
            span = Span(span.footage, span.numbers[:-held])
        parts.train.append(span)
    return parts


def _frames_needed(nodes: int, frames: int) -> int:
    return nodes * (frames + 1) + frames + nodes * frames


def _by_time(footage: Footage, nodes: int, frames: int) -> list[tuple[Span, Span]]:
    """Each node's stretch to keep and to test on. All test frames come at the end, after a gap that nobody gets."""
    length, needed = footage.high.length, _frames_needed(nodes, frames)
    if length < needed:
        raise _too_short(footage, needed, f"cutting it into training and test parts for {nodes} node(s)")
    held = max(nodes * frames, round(TEST_SHARE * length))
    kept, test = Span(footage, range(length - held - frames)), Span(footage, range(length - held, length))
    return list(zip(kept.cut(nodes), test.cut(nodes), strict=True))


def _divide(own: Sequence[Footage], frames: int, chance: random.Random) -> Spans:
    shortest = min(footage.high.length for footage in own)
    if len(own) >= 3 or (len(own) == 2 and shortest < _frames_needed(1, frames)):
        kept, test = _draw([Span(footage, range(footage.high.length)) for footage in own], TEST_SHARE, chance)
    else:
        kept, test = map(list, zip(*(_by_time(footage, 1, frames)[0] for footage in own), strict=True))
    return _with_validation(kept, test, frames, chance)


def _groups(library: list[Footage], split: str, nodes: int, chance: random.Random) -> list[list[Footage]]:
    """What stays together, in the order in which it is assigned."""
    if split not in SPLITS:
        raise SettingError("split", f"video is split by {', '.join(SPLITS)}, not {split!r}")
    if split != "by:folder":
        return [[footage] for footage in (chance.sample(library, len(library)) if split == "iid" else library)]
    folders: dict[object, list[Footage]] = {}
    for footage in library:
        folders.setdefault(footage.high.path.parent, []).append(footage)
    if len(folders) < nodes:
        raise SettingError("split", f"the clips lie in {len(folders)} folder(s), too few for {nodes} nodes")
    return list(folders.values())


def partition(library: list[Footage], split: str, nodes: int, frames: int, seed: int) -> list[Spans]:
    """Each node's parts, for samples of `frames` frames."""
    for footage in library:
        if footage.high.length < frames:
            raise _too_short(footage, frames, "one sample")
    chance = random.Random(seed)
    groups = _groups(library, split, nodes, chance)
    if len(groups) >= nodes:
        owned = ([footage for group in block for footage in group] for block in _blocks(groups, nodes))
        return [_divide(own, frames, chance) for own in owned]
    sharers = dict.fromkeys((footage for (footage,) in groups), 1)
    for _ in range(nodes - len(groups)):
        sharers[max(sharers, key=lambda footage: footage.high.length / (sharers[footage] + 1))] += 1
    pieces = (piece for footage, count in sharers.items() for piece in _by_time(footage, count, frames))
    return [_with_validation([kept], [test], frames, chance) for kept, test in pieces]
