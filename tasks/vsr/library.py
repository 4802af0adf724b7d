"""Finds the clips under a path, and pairs each with its low-resolution twin if there is one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ...errors import InputError
from ...text import natural_key
from ..common.image_files import is_image
from .clips import Clip, FrameFolder, describe
from .scaling import SCALE, degrade, to_floats
from .video import VIDEO_SUFFIXES, VideoFile

MAX_DEPTH = 16
MIN_SIDE = 16
HIGH = re.compile(r"gt|hr|hq|(?:(train|val|test)_)?sharp", re.IGNORECASE)
LOW = re.compile(r"lr|lq|lrx4|bix4|bdx4|(?:(train|val|test)_)?sharp_bicubic", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Footage:
    """A clip of targets, and the inputs if the user gave them."""

    high: Clip
    low: Clip | None = None

    @property
    def size(self) -> tuple[int, int]:
        """Of the targets: what is left over from a multiple of the scale is cut from the right and the bottom."""
        height, width = self.high.size
        return height - height % SCALE, width - width % SCALE

    def read(self, numbers: Sequence[int]) -> Iterator[tuple[Tensor | None, Tensor]]:
        """Each frame's given input, if any, and its target."""
        height, width = self.size
        lows = self.low.read(numbers) if self.low else None
        for high in self.high.read(numbers):
            yield next(lows)[:, : height // SCALE, : width // SCALE] if lows else None, high[:, :height, :width]

    def pairs(self, numbers: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each frame's input and target, as bytes."""
        for low, high in self.read(numbers):
            yield degrade(to_floats(high[None]))[0] if low is None else low, high


def _walk(folder: Path, depth: int = 0) -> Iterator[Clip]:
    if depth > MAX_DEPTH:
        raise InputError(f"{folder}: folders are nested more than {MAX_DEPTH} deep; is a link going in a circle?")
    names = sorted((entry.name for entry in folder.iterdir()), key=natural_key)
    entries = [folder / name for name in names if not name.startswith((".", "__"))]
    inner: list[Clip] = []
    for entry in entries:
        if entry.is_dir():
            inner += _walk(entry, depth + 1)
        elif entry.suffix.lower() in VIDEO_SUFFIXES:
            inner.append(VideoFile(entry))
    frames = [entry for entry in entries if is_image(entry.name) and entry.is_file()]
    # Pictures beside clips are their thumbnails.
    yield from inner or ([FrameFolder(folder, frames)] if frames else [])


def find_clips(source: str) -> list[Clip]:
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise InputError(f"{source}: no such file or folder; give a video, or a folder of videos or of frames")
    try:
        clips: list[Clip] = list(_walk(path)) if path.is_dir() else [VideoFile(path)]
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot be read: {error.strerror or error}") from None
    if not clips:
        raise InputError(f"{source}: holds no videos (such as .mp4, .mov, .mkv) and no frames (such as .png, .jpg)")
    return clips


def _role(clip: Clip, root: Path) -> tuple[re.Pattern[str] | None, tuple[str, ...]]:
    """Whether a folder on the clip's path marks it as high or low, and the rest of the path, which twins share."""
    parts = (clip.path.with_suffix("") if isinstance(clip, VideoFile) else clip.path).parts[len(root.parts) :]
    for place, part in enumerate(parts):
        for role in (HIGH, LOW):
            if match := role.fullmatch(part):
                rest = (name for name in parts[place + 1 :] if name.lower() != "x4")
                return role, (*parts[:place], (match[1] or "").lower(), *rest)
    return None, parts


def _checked(high: Clip, low: Clip | None) -> Footage:
    if min(high.size) < MIN_SIDE:
        raise InputError(f"{high.path}: its frames are {describe(high.size)}; they need {MIN_SIDE} pixels a side")
    if low and low.length != high.length:
        raise InputError(f"{low.path} has {low.length} frames, but {high.path} has {high.length}; a pair must match")
    if low and any(abs(small * SCALE - large) >= SCALE for small, large in zip(low.size, high.size, strict=True)):
        raise InputError(
            f"{low.path} is {describe(low.size)} and {high.path} is {describe(high.size)}; "
            f"the targets must be {SCALE} times the inputs"
        )
    return Footage(high, low)


def find_footage(source: str, notices: list[str]) -> list[Footage]:
    """In the order of their paths. Low-resolution folders count as such only beside high-resolution ones."""
    root = Path(source).expanduser()
    clips = [(clip, *_role(clip, root)) for clip in find_clips(source)]
    highs = {key for _, role, key in clips if role is HIGH}
    if not highs:
        return [_checked(clip, None) for clip, *_ in clips]
    lows: dict[tuple[str, ...], Clip] = {}
    for clip, role, key in clips:
        if role is LOW and key not in highs:
            raise InputError(f"{clip.path} has no high-resolution twin of the same name; add one or remove it")
        if role is LOW and lows.setdefault(key, clip) is not clip:
            raise InputError(f"{lows[key].path} and {clip.path} are both inputs for one clip; keep one of the two")
    if lows:
        notices.append(f"{source}: {len(lows)} of {len(highs)} clips come with their own low-resolution inputs")
    return [_checked(clip, lows.get(key) if role is HIGH else None) for clip, role, key in clips if role is not LOW]
