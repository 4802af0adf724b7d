"""Images of people as a data set."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..common.image_files import pixels_of
from .layouts import Shot

NOBODY = -1


def _numbered(labels: Iterable[Hashable]) -> Tensor:
    numbers: dict[Hashable, int] = {None: NOBODY}
    return torch.tensor([numbers.setdefault(label, len(numbers) - 1) for label in labels], dtype=torch.int64)


class People(Dataset[tuple[Tensor, Tensor]]):
    """Items are an unaugmented image, as bytes, and the number of its person."""

    def __init__(self, folder: Path, shots: Sequence[Shot], shape: list[int]) -> None:
        self.folder, self.shots, self.shape = folder.absolute(), shots, shape
        self.identities = _numbered(shot.person for shot in shots)
        # An image whose camera is unknown gets one to itself, so that it is never its own match.
        self.cameras = _numbered(shot.camera or (shot.name,) for shot in shots)
        self.is_query = torch.tensor([shot.part == "query" for shot in shots], dtype=torch.bool)
        self.regions: Tensor | None = None
        """Each image's head, torso and legs, once a method has asked for them."""
        self._held: Tensor | None = None

    @property
    def identity_count(self) -> int:
        return int(self.identities.max()) + 1

    def __len__(self) -> int:
        return len(self.shots)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.pixels(torch.tensor([index]))[0], self.identities[index]

    def pixels(self, indices: Tensor) -> Tensor:
        if self._held is not None:
            return self._held.index_select(0, indices)
        images = torch.empty(len(indices), *self.shape, dtype=torch.uint8)
        for image, index in zip(images.numpy(), indices.tolist(), strict=True):
            file = self.folder / self.shots[index].name
            image[:] = pixels_of(file, str(file), self.shape)
        return images

    def in_order(self, indices: Tensor, size: int) -> Iterator[Tensor]:
        return map(self.pixels, indices.split(size))

    def load(self, megabytes: float) -> "People":
        """Decode every image now, so that a broken one is not met hours later, and keep them if they fit."""
        everything = torch.arange(len(self))
        if len(self) * torch.Size(self.shape).numel() <= megabytes * 1e6:
            self._held = self.pixels(everything)
        else:
            for _ in self.in_order(everything, 64):
                pass
        return self
