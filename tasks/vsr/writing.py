"""`covey predict`: a video comes back as a video with its timing and sound, and frames as frames."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ...errors import InputError
from ...text import printable
from .clips import Clip, FrameFolder
from .library import find_clips
from .options import VsrOptions
from .scaling import SCALE
from .streaming import upscale
from .video import VideoFile, import_av

H264, VP9 = ("libx264", "aac"), ("libvpx-vp9", "libopus")
CODECS = {".mp4": H264, ".m4v": H264, ".mov": H264, ".mkv": H264, ".avi": H264, ".ts": H264, ".webm": VP9}
"""For the picture, and for sound that the container cannot take as it is."""
LIMITED_RANGE = 1
SECONDS_BETWEEN_LINES = 5


def _with_progress(frames: Iterable[Tensor], clip: Clip) -> Iterator[Tensor]:
    """A bar on a terminal, and a line now and then elsewhere."""
    name = printable(clip.path.name)
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import track

        yield from track(frames, escape(name), clip.length, console=Console(stderr=True))
        return
    told = time.monotonic()
    for done, frame in enumerate(frames, 1):
        yield frame
        if done == clip.length or time.monotonic() > told + SECONDS_BETWEEN_LINES:
            told = time.monotonic()
            print(f"{name}: frame {done}/{clip.length}", file=sys.stderr, flush=True)


@contextmanager
def _finished_or_absent(out: Path) -> Iterator[Path]:
    """Where to write, so that a failure leaves no half of a result at `out`."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".covey-", dir=out.parent) as scratch:
            draft = Path(scratch, out.name).absolute()
            yield draft
            draft.replace(out)
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror or error}; choose another --out") from None


def _write_frames(clip: FrameFolder, frames: Iterable[Tensor], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    distinct = len({file.stem for file in clip.files}) == clip.length
    for file, frame in zip(clip.files, frames, strict=True):
        picture = Image.fromarray(frame.permute(1, 2, 0).numpy())
        picture.save(out / f"{file.stem if distinct else file.name}.png", compress_level=1)


class _Sound:
    """Carries every sound track over, in step with the picture so that neither piles up in memory."""

    def __init__(self, source: Any, target: Any, fallback: str, notices: list[str]) -> None:
        self._target = target
        self._tracks, self._recoded = {}, set()
        for stream in source.streams.audio:
            if stream.codec_context is None:
                notices.append(f"sound track {stream.index} is in a format that FFmpeg cannot read, and is left out")
            elif stream.codec_context.codec.canonical_name in target.supported_codecs:
                self._tracks[stream] = target.add_stream_from_template(stream)
            else:
                self._tracks[stream] = target.add_stream(fallback, 48000, layout="stereo")
                self._recoded.add(stream)
                notices.append(f"the sound is converted from {stream.codec_context.name} to {fallback}, in stereo")
        self._packets = source.demux(list(self._tracks)) if self._tracks else iter(())
        self._reached = float("-inf")

    def copy_until(self, seconds: float) -> None:
        while self._reached < seconds and (packet := next(self._packets, None)) is not None:
            track = self._tracks[packet.stream]
            if packet.dts is not None:
                self._reached = packet.dts * packet.time_base
            if packet.stream in self._recoded:
                for sound in packet.decode():
                    self._target.mux(track.encode(sound))
            elif packet.size:
                packet.stream = track
                self._target.mux(packet)

    def finish(self) -> None:
        self.copy_until(float("inf"))
        for stream in self._recoded:
            self._target.mux(self._tracks[stream].encode(None))


def _add_picture(target: Any, codec: str, clip: VideoFile, source: Any, crf: int) -> Any:
    # Few frames of look-ahead: the encoder holds each of them at the full size.
    tuning = {"preset": "veryfast"} if codec == H264[0] else {"b": "0", "cpu-used": "5", "lag-in-frames": "8"}
    stream = target.add_stream(codec, clip.rate, {"crf": str(crf), **tuning})
    stream.height, stream.width = (side * SCALE for side in clip.size)
    stream.pix_fmt = "yuv420p"
    made, given = stream.codec_context, source.codec_context
    made.time_base = source.time_base if clip.stamps and target.format.name != "avi" else 1 / clip.rate
    if shape := source.sample_aspect_ratio:
        made.sample_aspect_ratio = 1 / shape if clip.orientation.transposed else shape
    made.colorspace = clip.colorspace  # always tagged, as players would guess from the new size
    made.color_primaries, made.color_trc, made.color_range = given.color_primaries, given.color_trc, LIMITED_RANGE
    return stream


def _write_video(clip: VideoFile, frames: Iterable[Tensor], out: Path, crf: int, notices: list[str]) -> None:
    av, (codec, sound_codec) = import_av("writing a video"), CODECS[out.suffix.lower()]
    with clip.opened() as (source, given):
        try:
            with av.open(os.fspath(out), "w") as target:
                stream = _add_picture(target, codec, clip, given, crf)
                tick: Fraction = stream.codec_context.time_base
                stamps = clip.stamps if clip.stamps and tick == given.time_base else range(clip.length)
                sound = _Sound(source, target, sound_codec, notices)
                for stamp, pixels in zip(stamps, frames, strict=True):
                    frame = av.VideoFrame.from_ndarray(pixels.permute(1, 2, 0).contiguous().numpy(), "rgb24")
                    frame.colorspace = stream.codec_context.colorspace
                    frame = frame.reformat(format="yuv420p", dst_color_range=LIMITED_RANGE)
                    frame.pts, frame.time_base = stamp, tick
                    target.mux(stream.encode(frame))
                    sound.copy_until(float(stamp * tick))
                target.mux(stream.encode(None))
                sound.finish()
        except av.FFmpegError as error:
            raise InputError(
                f"{out.name} cannot be encoded ({error.strerror}); try an --out that ends in .mkv"
            ) from None


def _check_out(source: Path, out: Path) -> None:
    if source.is_dir():
        if out.suffix.lower() in CODECS or out.is_file() or (out.is_dir() and any(out.iterdir())):
            raise InputError(f"{out}: a folder comes back as a folder; give --out a new or empty one")
    elif out.suffix.lower() not in CODECS or out.is_dir():
        raise InputError(f"{out}: a video comes back as a video; give --out a file that ends in {', '.join(CODECS)}")


def upscale_all(
    model: nn.Module, source: str, out: Path, device: torch.device, options: VsrOptions, notices: list[str]
) -> int:
    """A folder of many clips comes back in the same layout. Returns the number of frames."""
    clips, root = find_clips(source), Path(source).expanduser()
    _check_out(root, out)
    with _finished_or_absent(out.absolute()) as draft:
        for clip in clips:
            frames = _with_progress(upscale(model, clip.stream(), device, options), clip)
            place = draft / clip.path.relative_to(root)
            if isinstance(clip, FrameFolder):
                _write_frames(clip, frames, place)
            elif isinstance(clip, VideoFile):
                place.parent.mkdir(parents=True, exist_ok=True)
                place = place if place.suffix.lower() in CODECS else place.with_name(f"{place.name}.mp4")
                _write_video(clip, frames, place, options.crf, notices)
    return sum(clip.length for clip in clips)
