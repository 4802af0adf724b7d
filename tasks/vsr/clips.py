"""A clip is a run of frames of one size that can be read from any point. This file has the kind kept as pictures."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...text import natural_key
from ..common.image_files import opened, upright

MAX_SIDE = 8192


class Clip(ABC):
    """It holds no open file between reads, so it survives a fork."""

    path: Path
    length: int
    size: tuple[int, int]
    """Height and width, upright."""

    @abstractmethod
    def read(self, numbers: Iterable[int]) -> Iterator[Tensor]:
        """The frames with these rising numbers, one at a time, as RGB bytes `(3, height, width)`."""

    def stream(self) -> Iterator[Tensor]:
        """All frames, with the truest colours to be had."""
        return self.read(range(self.length))

    def lead_in(self, number: int) -> int:
        """How many other frames must be decoded to get at this one."""
        return 0


def describe(size: Iterable[int]) -> str:
    height, width = size
    return f"{width}x{height}"


def check_size(path: Path, size: tuple[int, int]) -> tuple[int, int]:
    if max(size) > MAX_SIDE:
        raise InputError(f"{path}: its frames are {describe(size)}; scale them to at most {MAX_SIDE} pixels a side")
    return size


def _pixels(file: Path) -> Tensor:
    with opened(file, str(file)) as picture:
        return torch.from_numpy(np.array(upright(picture, "RGB"))).permute(2, 0, 1)


def _stored_size(file: Path) -> tuple[int, int]:
    with opened(file, str(file)) as picture:
        return picture.height, picture.width


class FrameFolder(Clip):
    def __init__(self, path: Path, files: Iterable[Path]) -> None:
        self.path, self.files = path, sorted(files, key=lambda file: natural_key(file.name))
        self.length = len(self.files)
        stored = check_size(path, _stored_size(self.files[0]))
        for file in self.files[1:]:
            self._expect(file, _stored_size(file), stored)
        _, height, width = _pixels(self.files[0]).shape
        self.size = height, width

    def _expect(self, file: Path, size: tuple[int, ...], wanted: tuple[int, int]) -> None:
        if size != wanted:
            raise InputError(
                f"{file} is {describe(size)}, but {self.files[0].name} is {describe(wanted)}; "
                "keep each clip in a folder of its own, with frames of one size"
            )

    def read(self, numbers: Iterable[int]) -> Iterator[Tensor]:
        for number in numbers:
            frame = _pixels(self.files[number])
            self._expect(self.files[number], frame.shape[1:], self.size)
            yield frame
