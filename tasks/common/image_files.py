"""Finds image files among a folder's litter, and decodes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ...errors import InputError

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
LITTER = ("thumbs.db", "desktop.ini")


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def files_under(folder: Path) -> Iterator[str]:
    """Return relative paths. It follows links but skips cycles, hidden files and file managers' own."""

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        above = {place.resolve() for place in (here, *here.parents)} if folders else set()
        folders[:] = [
            name for name in folders if not name.startswith((".", "__")) and (here / name).resolve() not in above
        ]
        inside = "".join(f"{part}/" for part in here.relative_to(folder).parts)
        yield from (inside + name for name in files if name[0] != "." and name.lower() not in LITTER)


@contextmanager
def opened(file: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=FORMATS) as stored:
            yield stored
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: not a readable image ({error}); repair or remove it") from None


def size_of(file: Path) -> tuple[int, int]:
    """The width and height of the upright image."""
    with opened(file, str(file)) as stored:
        return ImageOps.exif_transpose(stored).size


def upright(image: Image.Image, mode: str) -> Image.Image:
    """An opened image as a viewer shows it, in `L` or `RGB`."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # or black strokes on a clear ground would be black all over
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def pixels_of(file: Path | IO[bytes], name: str, shape: list[int]) -> NDArray[np.uint8]:
    """An upright image as bytes in the shape of channels, height and width."""
    channels, height, width = shape
    with opened(file, name) as stored:
        stored.draft(None, (2 * width, 2 * height))  # a large JPEG decodes much faster at a fraction of its size
        image = upright(stored, "L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)
