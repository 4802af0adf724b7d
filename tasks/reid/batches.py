"""Training batches: P people with K images each, flipped, shifted and partly erased."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..base import Batch
from .options import ReidOptions
from .people import People

SHIFT = 10 / 256
"""The furthest that an image moves, as a share of its height."""
ERASED_AREA, ERASED_ASPECT = (0.02, 0.4), 0.3
GREY = (124, 116, 104)
"""ImageNet's mean colour."""


def draw_rows(by_person: list[Tensor], people: int, shots: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Batches without end. All people have their turn before anyone has a second."""
    people = min(people, len(by_person))
    while True:
        order = torch.randperm(len(by_person), generator=generator)
        for chosen in order[: len(order) - len(order) % people].view(-1, people).tolist():
            own = (by_person[person] for person in chosen)
            # Someone with too few images gives each of them before any is repeated.
            yield torch.cat(
                [rows[torch.randperm(len(rows), generator=generator)].repeat(shots)[:shots] for rows in own]
            )


def _erase(image: Tensor, area: float, aspect: float, top: float, left: float) -> None:
    height, width = image.shape[1:]
    pixels = height * width * (ERASED_AREA[0] + area * (ERASED_AREA[1] - ERASED_AREA[0]))
    ratio = ERASED_ASPECT ** (2 * aspect - 1)
    rows, columns = min(height, round(math.sqrt(pixels * ratio))), min(width, round(math.sqrt(pixels / ratio)))
    row, column = round(top * (height - rows)), round(left * (width - columns))
    for channel, grey in zip(image, GREY, strict=True):
        channel[row : row + rows, column : column + columns] = grey


def augment(images: Tensor, erasing: float, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """The new images, which of them were flipped, and how far each then moved, in shares of its width and height."""
    count, _, height, width = images.shape
    reach = round(SHIFT * height)
    flipped = torch.rand(count, generator=generator) < 0.5
    moves = torch.randint(-reach, reach + 1, (count, 2), generator=generator)
    erasures = torch.rand(count, 5, generator=generator).tolist()
    images[flipped] = images[flipped].flip(3)
    padded = torch.nn.functional.pad(images, (reach,) * 4)
    for image, source, (left, top), (chance, *where) in zip(
        images, padded, (reach - moves).tolist(), erasures, strict=True
    ):
        image.copy_(source[:, top : top + height, left : left + width])
        if chance < erasing:
            _erase(image, *where)
    return images, flipped, moves / torch.tensor([width, height])


def follow(regions: Tensor, flipped: Tensor, moves: Tensor) -> Tensor:
    """Where regions, each left, top, right and bottom, are after `augment`."""
    left, top, right, bottom = regions.unbind(2)
    mirrored = torch.stack([1 - right, top, 1 - left, bottom], 2)
    return (torch.where(flipped[:, None, None], mirrored, regions) + moves.repeat(1, 2)[:, None]).clamp(0, 1)


def training_batches(people: People, size: int, options: ReidOptions, generator: torch.Generator) -> Iterator[Batch]:
    """Images, identities and, where they are known, each image's regions. There is no end to them."""
    regions = people.regions
    by_person = list(people.identities.argsort(stable=True).split(people.identities.bincount().tolist()))
    for rows in draw_rows(by_person, size // options.shots, options.shots, generator):
        images, flipped, moves = augment(people.pixels(rows), options.erasing, generator)
        yield [images, people.identities[rows], *([] if regions is None else [follow(regions[rows], flipped, moves)])]
