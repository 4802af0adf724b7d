"""Pixels and their sizes. Frames are `(..., 3, height, width)`: bytes when stored, and from 0 to 1 in a model."""

import torch
from torch import Tensor
from torch.nn import functional

SCALE = 4
LUMA = (65.481, 128.553, 24.966)
"""BT.601's weights for red, green and blue, on its scale of 16 to 235."""


def to_floats(frames: Tensor) -> Tensor:
    return frames.contiguous().float().div_(255)


def to_bytes(frames: Tensor) -> Tensor:
    return frames.float().mul(255).nan_to_num_().clamp_(0, 255).round_().byte()


def luma(frames: Tensor) -> Tensor:
    """One channel from 0 to 219, for frames from 0 to 1."""
    red, green, blue = torch.split(frames, 1, -3)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def resize(frames: Tensor, height: int, width: int) -> Tensor:
    """Antialiased bicubic, with the kernel of MATLAB and Pillow, on which published scores rest."""
    resized = functional.interpolate(frames.flatten(0, -4), (height, width), mode="bicubic", antialias=True)
    return torch.unflatten(resized, 0, frames.shape[:-3])


def bicubic(frames: Tensor) -> Tensor:
    """The baseline upscaler."""
    return resize(frames, frames.shape[-2] * SCALE, frames.shape[-1] * SCALE)


def degrade(frames: Tensor) -> Tensor:
    """The low-resolution bytes for frames from 0 to 1, whose sides are multiples of the scale."""
    return to_bytes(resize(frames, frames.shape[-2] // SCALE, frames.shape[-1] // SCALE))
