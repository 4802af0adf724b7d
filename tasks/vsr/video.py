"""Reads video files, through PyAV."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...errors import InputError, missing_extra
from .clips import Clip, check_size, describe

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".flv", ".3gp", ".ogv", ".y4m", ".gif", ".mxf", ".h264", ".hevc"),
)
RGB, BT709, UNTAGGED, RESERVED, BT601 = 0, 1, 2, 3, 6
"""FFmpeg's numbers for colour spaces."""


def import_av(purpose: object, extra: str = "video") -> Any:
    try:
        import av
    except ImportError:
        raise missing_extra(purpose, extra) from None
    return av


@dataclass(frozen=True)
class Orientation:
    """What makes a stored frame the one that a player shows: one of four turns, which may be mirrored."""

    transposed: bool = False
    flipped: tuple[int, ...] = ()
    """The axes to reverse after that: 0 for rows and 1 for columns."""

    @classmethod
    def of(cls, frame: Any) -> "Orientation":
        """The display matrix takes the point (x, y) to (ax + cy, bx + dy). Other angles go to the nearest turn."""
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
        transposed = abs(b) + abs(c) > abs(a) + abs(d)
        return cls(transposed, tuple(axis for axis, sign in enumerate((b, c) if transposed else (d, a)) if sign < 0))

    def apply(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return np.flip(pixels.swapaxes(0, 1) if self.transposed else pixels, self.flipped)


def _colorspace(frame: Any) -> int:
    """The frame's own matrix between YUV and RGB. Without one, players go by the size, and FFmpeg takes BT.601."""
    if frame.colorspace not in (RGB, UNTAGGED, RESERVED):
        return int(frame.colorspace)
    shorter, longer = sorted((frame.height, frame.width))
    return BT709 if longer >= 1280 or shorter > 576 else BT601


class VideoFile(Clip):
    """Opening one lists its packets, which takes no decoding, and decodes the first frame."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.opened() as (container, stream):
            packets = [(each.pts, each.is_keyframe, each.is_discard) for each in container.demux(stream) if each.size]
            # AVI counts dropped frames too, so only in the MP4 family does a shortfall prove damage.
            if "mp4" in container.format.name and len(packets) < stream.frames and not self._ends(stream, packets):
                raise self._damaged(f"it breaks off after {len(packets)} of {stream.frames} frames")
            self.rate: Fraction = stream.guessed_rate or stream.average_rate or Fraction(25)
            # AVI stamps frames in the order of decoding, and a bare stream not at all.
            timed = container.format.name != "avi" and all(stamp is not None for stamp, *_ in packets)
        with self.opened() as (container, stream):
            first = next(container.decode(stream), None)
            if first is None:
                raise self._damaged("it holds no frame")
            self.orientation, self.colorspace = Orientation.of(first), _colorspace(first)
            self._stored = check_size(path, (first.height, first.width))
        self.size = self._stored[::-1] if self.orientation.transposed else self._stored
        shown = [stamp for stamp, _, hidden in packets if not hidden]
        self.stamps: list[int] = sorted(stamp for stamp in shown if stamp >= (first.pts or 0)) if timed else []
        self.length = len(self.stamps if timed else shown)
        keys = {stamp for stamp, is_key, _ in packets if is_key}
        self._keys = [0, *(number for number, stamp in enumerate(self.stamps) if number and stamp in keys)]

    @staticmethod
    def _ends(stream: Any, packets: list[tuple[int, bool, bool]]) -> bool:
        """Whether the packets reach the stated end, as they do in a clip that was trimmed without re-encoding."""
        stamps = [stamp for stamp, *_ in packets]
        return bool(stamps) and max(stamps) - min(stamps) >= 0.95 * (stream.duration or 0)

    def _damaged(self, why: str) -> InputError:
        return InputError(f"{self.path}: not a readable video ({why}); replace it or remove it")

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, Any]]:
        """The container and its video stream."""
        av = import_av(f"{self.path}: reading a video")
        try:
            # A file is only ever a file: neither its name nor a playlist inside it may lead to the network.
            options = {"protocol_whitelist": "file"}
            with av.open(str(self.path.absolute()), container_options=options, metadata_errors="replace") as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise self._damaged("it has no video stream that can be decoded")
                stream.codec_context.thread_count = 1  # no thread may outlive a read, as the launcher forks
                yield container, stream
        except av.FFmpegError as error:
            raise self._damaged(error.strerror) from None

    def lead_in(self, number: int) -> int:
        return number - self._keys[bisect_right(self._keys, number) - 1]

    def _decode(self, key: int) -> Iterator[tuple[int, Any]]:
        """Numbered frames from this key frame on."""
        with self.opened() as (container, stream):
            if key:
                # The first packet names the encoder, and FFmpeg needs that to work round old encoders' faults.
                next(container.demux(stream)).decode()
                container.seek(self.stamps[key], stream=stream)
            for count, frame in enumerate(container.decode(stream)):
                timed = self.stamps and frame.pts is not None
                yield bisect_right(self.stamps, frame.pts) - 1 if timed else key + count, frame

    def _from(self, key: int) -> Iterator[tuple[int, Any]]:
        """Some containers overshoot a seek, and then an earlier key frame is tried."""
        frames = self._decode(key)
        first = next(frames, None)
        if key and (first is None or first[0] > key):
            yield from self._from(key - 1 - self.lead_in(key - 1))
        elif first is not None:
            yield first
            yield from frames

    def stream(self) -> Iterator[Tensor]:
        """FFmpeg's usual way to RGB is seven times as fast, but its colours are blocky and half a level dark."""
        flags = import_av(self.path).video.reformatter.Interpolation
        return self.read(range(self.length), flags.BICUBIC | flags.ACCURATE_RND | flags.FULL_CHR_H_INT)

    def read(self, numbers: Iterable[int], conversion: int | None = None) -> Iterator[Tensor]:
        frames: Iterator[tuple[int, Any]] | None = None
        at, frame = -1, None
        for number in numbers:
            key = number - self.lead_in(number)
            if frames is None or key > at + 1:
                frames = self._from(key)
            while at < number:
                at, frame = next(frames, (-1, None))
                if frame is None:
                    raise self._damaged(f"frame {number + 1} of {self.length} cannot be decoded")
            yield self._pixels(frame, number, conversion)

    def _pixels(self, frame: Any, number: int, conversion: int | None) -> Tensor:
        if (frame.height, frame.width) != self._stored:
            raise InputError(
                f"{self.path}: frame {number + 1} is {describe((frame.height, frame.width))}, "
                f"but the first is {describe(self._stored)}; cut it into clips of one size each"
            )
        if frame.is_corrupt:
            raise self._damaged(f"frame {number + 1} is corrupt")
        frame.colorspace = _colorspace(frame)
        pixels = self.orientation.apply(frame.to_ndarray(format="rgb24", interpolation=conversion, threads=1))
        return torch.from_numpy(pixels.copy()).permute(2, 0, 1)
