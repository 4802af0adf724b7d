"""The `[reid]` table of the config file."""

from typing import Literal

from pydantic import Field

from ...settings import Settings


class ReidOptions(Settings):
    height: int = Field(128, ge=32, le=1024, multiple_of=32)
    """Images are resized to this height, and half as wide."""
    steps: int = Field(20, ge=1)
    """Training steps in an epoch, however many images a node has."""
    shots: int = Field(4, ge=2)
    """Images of each identity in a batch."""
    erasing: float = Field(0.5, ge=0, le=1)
    """The chance that a rectangle of a training image is blanked out."""
    margin: float = Field(0.5, ge=0)
    """The margin of the triplet loss."""
    last_stride: Literal[1, 2] = 1
    """The stride of a ResNet's last stage."""
    keypoints: str = ""
    """A keypoint file or folder, relative to the site; it may hold `{node}`. Unset, any in the site are used."""
    confidence: float = Field(0.3, gt=0)
    """A keypoint that is less certain than this counts as hidden."""
    test_images: int = Field(256, ge=8)
    """About how many of its held-out images a node scores in each round, and keeps for validation."""
    memory_mb: float = Field(512.0, gt=0)
    """A node whose decoded training images take more megabytes than this decodes each batch anew."""

    normalise: bool = True
    """Whether features are scaled to unit length before they are ranked."""
    gallery: str = ""
    """The folder of images that `predict` ranks. Unset, its input must have query and gallery folders."""
    top: int = Field(10, ge=1)
    """How many gallery images `predict` lists for each query."""

    @property
    def shape(self) -> list[int]:
        return [3, self.height, self.height // 2]
