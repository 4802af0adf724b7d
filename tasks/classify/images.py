"""Folders of images. Files are decoded as batches ask for them, so a set may be larger than memory."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from ...errors import InputError
from ..base import Json, Samples
from .classes import number_labels
from .pool import Array, Pool, Request, listing, natural_order

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
PART_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
MOST_BYTES_HELD = 256 * 2**20
"""A source whose decoded images take no more than this is held in memory."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def pixels_of(file: Path | IO[bytes], name: str, shape: list[int]) -> Array:
    """An upright image as bytes in the shape of channels, height and width."""
    channels, height, width = shape
    try:
        with Image.open(file, formats=FORMATS) as stored:
            stored.draft(None, (2 * width, 2 * height))  # a large JPEG decodes much faster at a fraction of its size
            image = ImageOps.exif_transpose(stored)
            if image.mode == "F":
                raise ValueError("its pixels are floats, whose range is unknown")
            if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255
                image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
            image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: not a readable image ({error}); repair or remove it") from None
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)


class ImageFiles(Dataset[Tensor]):
    def __init__(self, folder: Path, names: Array, shape: list[int]) -> None:
        self._folder, self._names, self._shape = folder, names, shape

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Tensor:
        file = self._folder / self._names[index]
        return torch.from_numpy(pixels_of(file, str(file), self._shape)).contiguous() / 255


@dataclass(frozen=True)
class Images:
    folder: Path
    names: Array
    shape: list[int]

    def __len__(self) -> int:
        return len(self.names)

    def survey(self, rows: Array) -> Json:
        return {"shape": self.shape, "pixels": True}

    def encode(self, rows: Array, encoding: Json) -> Samples:
        shape = encoding["shape"]
        if not encoding.get("pixels"):
            raise InputError(
                f"{self.folder}: holds images, but the run was not trained on image files or a set of images"
            )
        files = ImageFiles(self.folder.resolve(), self.names[rows], shape)
        if len(self) * 4 * np.prod(shape) > MOST_BYTES_HELD:
            for row in range(len(files)):
                files[row]  # finds a broken file now, not hours into the training
            return files
        held = torch.empty(len(files), *shape)
        for row in range(len(files)):
            held[row] = files[row]
        return held


def _walk(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        above = {place.resolve() for place in (here, *here.parents)} if folders else set()
        folders[:] = [
            name for name in folders if not name.startswith((".", "__")) and (here / name).resolve() not in above
        ]
        inside = here.relative_to(folder)
        litter = ("thumbs.db", "desktop.ini")
        yield from ((inside / name).as_posix() for name in files if name[0] != "." and name.lower() not in litter)


def _class_of(folder: Path, name: str, in_parts: bool) -> str:
    parents = name.split("/")[int(in_parts) : -1]
    if not parents:
        raise InputError(f"{folder / name}: lies outside the class folders; move it into a folder named for its class")
    return parents[0]


def read_images(path: Path, request: Request) -> Pool:
    folder, found = (path, natural_order(_walk(path))) if path.is_dir() else (path.parent, [path.name])
    names = [name for name in found if is_image(Path(name))]
    if not names:
        raise InputError(
            f"{path}: holds no images; give a folder with a folder of images for each class, one data file, "
            f"or a pattern such as {path / '{node}.csv'}"
        )
    if others := [name for name in found if not is_image(Path(name))]:
        request.notices.append(f"{path}: passed over {len(others)} files that are not images: {listing(others, 3)}")
    in_parts = all(name.partition("/")[0].lower() in PART_NAMES and name.count("/") > 1 for name in names)
    if in_parts and request.labelled:
        request.notices.append(f"{path}: its training and test folders are taken together, as one set")
    labels = [_class_of(folder, name, in_parts) if request.labelled else "" for name in names]
    origins = np.array(names)
    side = request.options.image_size
    inputs = Images(folder, origins, [1 if request.options.grey else 3, side, side])
    return Pool(str(path), inputs, *number_labels(np.array(labels)), origins=origins)
