"""The `[vsr]` table of the config file."""

from typing import Literal

from pydantic import Field, model_validator

from ...settings import Settings


class VsrOptions(Settings):
    frames: int = Field(5, ge=1, le=100)
    """Consecutive frames in a training sample."""
    crop: int = Field(96, ge=16, le=2048, multiple_of=4)
    """The side of a training sample's target, in pixels. A node with smaller frames uses what it has."""
    crops: int = Field(64, ge=1)
    """Training samples that each node draws in an epoch, however much video it has."""
    zoom: float = Field(4.0, ge=1, le=16)
    """Training targets are shrunk by up to this factor, which makes soft video sharp. Not for given pairs."""
    drift: int = Field(2, ge=0, le=64)
    """Training crops pan by up to this many target pixels a frame, so that still scenes move. Not for given pairs."""
    test_crops: int = Field(4, ge=1, le=1000)
    """How many fixed samples of its held-out video a node scores in each round, and keeps for validation."""
    memory_mb: float = Field(512.0, gt=0)
    """Megabytes of decoded frames that a node keeps. With more video than that, each epoch decodes a few shots."""
    degraded: tuple[str, ...] = ()
    """For experiments: the nodes whose training targets are blurred and noisy."""
    try_model: bool = True
    """Whether to try the model on the CPU before training. Switch it off for one that has only CUDA kernels."""

    window: int = Field(16, ge=1, le=1000)
    """Frames that the model sees at once in `evaluate` and `predict`."""
    tile: int = Field(320, ge=96, le=8192, multiple_of=8)
    """Input frames with a side longer than this are upscaled in overlapping tiles."""
    repeat_frame: bool = False
    """Show the model copies of each frame in place of its neighbours, to measure what the neighbours are worth."""
    vmaf: bool = False
    """Whether `evaluate` adds VMAF."""
    lpips: Literal["alex", "vgg"] | None = None
    """The network with which `evaluate` adds LPIPS."""
    crf: int = Field(16, ge=0, le=51)
    """The quality of the video that `predict` writes; lower is better and larger."""

    @model_validator(mode="before")
    @classmethod
    def _nodes_as_names(cls, values: dict[str, object]) -> dict[str, object]:
        if "degraded" not in values:
            return values
        nodes = values["degraded"]
        listed = nodes if isinstance(nodes, list | tuple) else str(nodes).split(",")
        return values | {"degraded": [str(node).strip() for node in listed]}
