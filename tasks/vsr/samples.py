"""From spans of footage to samples: random crops to train on, and fixed ones to score."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..base import Batch
from .motion import smooth
from .options import VsrOptions
from .scaling import SCALE, degrade, resize, to_bytes, to_floats
from .splits import Span

SHOTS_AN_EPOCH = 6
SPARE_FRAMES = 3
"""By how much a shot is longer than a sample."""
LONG_LEAD_IN = 30
SCORED_SIDE = 128
DEGRADING_NOISE = 0.05

Shot = list[tuple[Tensor | None, Tensor]]
"""Decoded, consecutive frames: the given input, if any, and the target."""
Pair = tuple[Tensor, Tensor]


def _side(spans: Sequence[Span], wanted: int) -> int:
    return min([wanted, *(min(span.footage.size) for span in spans)])


def _cut(frames: Sequence[Tensor], top: int, left: int, side: int) -> Tensor:
    """The crops keep their channels last, as stored, for which resizing has fast kernels."""
    crops = [frame[:, top : top + side, left : left + side].permute(1, 2, 0) for frame in frames]
    return torch.stack(crops).permute(0, 3, 1, 2)


def _cut_pair(shot: Sequence[tuple[Tensor | None, Tensor]], side: int, down: float, across: float) -> Pair:
    """`down` and `across` place the crop, from 0 to 1."""
    _, height, width = shot[0][1].shape
    top, left = round(down * (height - side) / SCALE), round(across * (width - side) / SCALE)
    target = to_floats(_cut([high for _, high in shot], top * SCALE, left * SCALE, side))
    lows = [low for low, _ in shot if low is not None]
    return to_floats(_cut(lows, top, left, side // SCALE) if lows else degrade(target)), target


class Windows:
    """A dataset of every run of `frames` frames in some spans, cropped at the centre and decoded on demand."""

    def __init__(self, spans: Sequence[Span], frames: int, side: int) -> None:
        self.spans, self.frames, self.side = spans, frames, _side(spans, side)
        self._starts = list(accumulate((len(span.numbers) - frames + 1 for span in spans), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def decode(self, index: int, roughly: bool = False) -> Shot:
        """`roughly` lets a window that is costly to reach move back to its key frame, if that is in the span."""
        for span, start in zip(self.spans, self._starts, strict=False):
            if index - start + self.frames <= len(span.numbers):
                first = span.numbers[index - start]
                lead_in = span.footage.high.lead_in(first)
                if roughly and lead_in > LONG_LEAD_IN and first - lead_in in span.numbers:
                    first -= lead_in
                return list(span.footage.read(range(first, first + self.frames)))
        raise IndexError(index)

    def __getitem__(self, index: int) -> Pair:
        return _cut_pair(self.decode(index), self.side, 0.5, 0.5)


def fixed_crops(spans: Sequence[Span], options: VsrOptions) -> list[Pair]:
    """Samples from evenly spaced times, at places that are scattered round the middle of the frame."""
    windows, count = Windows(spans, options.frames, max(SCORED_SIDE, options.crop)), options.test_crops
    places = random.Random(0)
    times = [len(windows) * (2 * place + 1) // (2 * count) for place in range(count if spans else 0)]
    shots = (windows.decode(time, roughly=True) for time in times)
    return [_cut_pair(shot, windows.side, places.triangular(), places.triangular()) for shot in shots]


class TrainingSet(Windows):
    """Footage that fits the memory limit is decoded once, now. Otherwise each epoch decodes a few short shots."""

    def __init__(self, spans: Sequence[Span], options: VsrOptions, degraded: bool = False) -> None:
        super().__init__(spans, options.frames, options.crop)
        self._options, self._degraded = options, degraded
        self._room = options.memory_mb * 2**20
        fits = sum(map(self._bytes, spans)) <= self._room
        self._kept = [list(span.footage.read(span.numbers)) for span in spans] if fits else []
        length = options.frames + SPARE_FRAMES
        self._shots = [span.cut(max(1, len(span.numbers) // length)) for span in spans]

    @staticmethod
    def _bytes(span: Span) -> float:
        return len(span.numbers) * 3 * math.prod(span.footage.size) * (1 + SCALE**-2 if span.footage.low else 1)

    def __getitem__(self, index: int) -> Pair:
        for shot, start in zip(self._kept, self._starts, strict=False):
            if index - start + self.frames <= len(shot):
                return _cut_pair(shot[index - start :][: self.frames], self.side, 0.5, 0.5)
        return super().__getitem__(index)

    def _decode_some(self, chance: random.Random) -> list[Shot]:
        """Shots that lie soon after a key frame are the likeliest, since all frames before them must be decoded too."""
        decoded: list[Shot] = []
        room = self._room
        for shots in chance.choices(self._shots, [len(shots) for shots in self._shots], k=SHOTS_AN_EPOCH):
            costs = [shot.footage.high.lead_in(shot.numbers[0]) + len(shot.numbers) for shot in shots]
            (shot,) = chance.choices(shots, [cost**-2 for cost in costs])
            room -= self._bytes(shot)
            if room >= 0 or not decoded:
                decoded.append(list(shot.footage.read(shot.numbers)))
        return decoded

    def _zoomed(self, frames: Sequence[Tensor], chance: random.Random) -> Tensor:
        """A target that is shrunk from a larger crop, and pans."""
        _, height, width = frames[0].shape
        slack = min(self._options.drift * (len(frames) - 1), min(height, width) - self.side)
        roomy = self.side + slack
        taken = int(roomy * min(self._options.zoom, min(height, width) / roomy) ** math.sqrt(chance.random()))
        region = _cut(frames, chance.randint(0, height - taken), chance.randint(0, width - taken), taken)
        region = resize(region, roomy, roomy)
        path = zip(region, _pan(slack, len(frames), chance), _pan(slack, len(frames), chance), strict=True)
        return torch.cat([_cut([frame], top, left, self.side) for frame, top, left in path])

    def _sample(self, shot: Shot, chance: random.Random) -> Pair:
        start = chance.randint(0, len(shot) - self.frames)
        shot = shot[start : start + self.frames]
        if shot[0][0] is None:
            target = to_floats(self._zoomed([high for _, high in shot], chance))
            low = to_floats(degrade(target))
        else:
            low, target = _cut_pair(shot, self.side, chance.random(), chance.random())
        flips = [axis for axis in (0, 2, 3) if chance.random() < 0.5]
        low, target = low.flip(flips), target.flip(flips)
        return (low.mT, target.mT) if chance.random() < 0.5 else (low, target)

    def batches(self, size: int, generator: torch.Generator) -> Iterator[Batch]:
        chance = random.Random(int(torch.randint(2**62, (), generator=generator)))
        shots = self._kept or self._decode_some(chance)
        drawn = chance.choices(shots, [len(shot) - self.frames + 1 for shot in shots], k=self._options.crops)
        for start in range(0, len(drawn), size):
            samples = [self._sample(shot, chance) for shot in drawn[start : start + size]]
            inputs, targets = (torch.stack(column) for column in zip(*samples, strict=True))
            yield inputs, _spoil(targets, generator) if self._degraded else targets


def _pan(slack: int, frames: int, chance: random.Random) -> list[int]:
    start, stop = chance.sample([0, chance.uniform(0, slack)], 2)
    return torch.linspace(start, stop, frames).round().int().tolist()


def _spoil(targets: Tensor, generator: torch.Generator) -> Tensor:
    blurred = smooth(smooth(targets.flatten(0, 1))).view_as(targets)
    return to_floats(to_bytes(blurred + DEGRADING_NOISE * torch.randn(targets.shape, generator=generator)))
