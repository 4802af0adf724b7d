"""What a frame's neighbours know about the detail between its pixels. Nothing here is learned.

Detail too fine for the small frame folds back into it as aliasing. Move the scene by d pixels, and the true picture
moves with it while the aliasing also turns by the angle 2 pi d. So the difference between a frame and a neighbour that
is aligned with it, taken along sin(2 pi d) and 1 - cos(2 pi d) for each axis, is nearly linear in the lost detail.
A network can use that from its first steps, whereas learning to align frames takes hours.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

CLUES = 5
LEVELS = (4, 2, 1, 1)
"""By how much the frames are shrunk in each pass of the motion search."""
GRID = 2 * LEVELS[0]
"""The sides of a frame must be multiples of this."""
FLAT = 2e-5
"""Squared contrast below which a patch says nothing about motion."""


def smooth(maps: Tensor) -> Tensor:
    """A 3 x 3 binomial blur."""
    maps = functional.pad(maps, (1, 1, 1, 1), mode="replicate")
    maps = (maps[..., :-2, :] + maps[..., 2:, :]).add_(maps[..., 1:-1, :], alpha=2)
    return (maps[..., :-2] + maps[..., 2:]).add_(maps[..., 1:-1], alpha=2).div_(16)


def _halve(maps: Tensor) -> Tensor:
    maps = maps[..., ::2, :] + maps[..., 1::2, :]
    return (maps[..., ::2] + maps[..., 1::2]).div_(4)


def _around(maps: Tensor) -> Tensor:
    """The mean over a window of some 7 pixels, at half the size."""
    return smooth(smooth(_halve(maps)))


def _stretch(maps: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(maps, like.shape[-2:], mode="bilinear")


def _slopes(grey: Tensor) -> Tensor:
    grey = functional.pad(grey, (1, 1, 1, 1), mode="replicate")
    return torch.cat([grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2], grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]], 1) / 2


def _warp(grey: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """The picture at each pixel's position plus its flow, which is (right, down) in pixels."""
    height, width = grey.shape[-2:]
    across = (flow[:, 0] + torch.arange(0.5, width, device=grey.device)) * (2 / width) - 1
    down = (flow[:, 1] + torch.arange(0.5, height, device=grey.device)[:, None]) * (2 / height) - 1
    return functional.grid_sample(grey, torch.stack([across, down], -1), mode, "border", align_corners=False)


def find_flow(grey: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """Where each pixel of the frames `own` lies in the frames `other`: Lucas-Kanade, from coarse to fine."""
    pyramid = {1: smooth(grey)}
    for level in (2, 4):
        pyramid[level] = smooth(_halve(pyramid[level // 2]))
    flow = grey.new_zeros(len(own), 2, 1, 1)
    for level in LEVELS:
        frames = pyramid[level]
        slopes = _slopes(frames)
        xx, yy, xy = _around(torch.cat([slopes.square(), slopes.prod(1, keepdim=True)], 1)).split(1, 1)
        damping = FLAT + 0.02 * (xx + yy)
        xx, yy = xx + damping, yy + damping
        inverse = (torch.cat([yy, xx, -xy], 1) / (xx * yy - xy * xy))[own]
        error = frames[own] - _warp(frames[other], _stretch(flow, frames) / level)
        pull = _around(slopes[own] * error)
        step = inverse[:, :2] * pull + inverse[:, 2:] * pull.flip(1)
        flow = smooth(_stretch(flow, step).add_(step.clamp_(-1.5, 1.5), alpha=level))
    return _stretch(flow, grey)


@torch.no_grad()
def clues(grey: Tensor, reach: int) -> Tensor:
    """`(B * T, CLUES, h, w)` for grey clips `(B, T, 1, h, w)`, from the frames up to `reach` before and after."""
    clips, length = grey.shape[:2]
    grey = grey.flatten(0, 1)
    sums = grey.new_zeros(len(grey), CLUES, *grey.shape[-2:])
    if length == 1:
        return sums
    number = torch.arange(clips * length, device=grey.device)
    same_clip = number[:, None] // length == number // length
    apart = (number[:, None] - number).abs()
    own, other = (same_clip & (apart > 0) & (apart <= reach)).nonzero().unbind(1)

    flow = find_flow(grey, own, other)
    difference = _warp(grey[other], flow, "bicubic") - grey[own]
    # Aliasing is faint and fine. Anything more is a cut, an occlusion or a wrong flow, and that neighbour is muted.
    contrast = smooth(_halve(_slopes(grey).square().sum(1, keepdim=True)))[own]
    misfit = smooth(_halve(smooth(difference).square())) / (0.02 * contrast + FLAT / 4)
    trust = _stretch(1 / (1 + misfit.square()), grey)
    angle = flow * (2 * math.pi)
    basis = torch.cat([torch.ones_like(trust), angle.sin(), (1 - angle.cos()) / 2], 1)
    weighted = basis * trust
    sums.index_add_(0, own, weighted * difference)
    return sums / torch.full_like(sums, 0.5).index_add_(0, own, weighted * basis)
