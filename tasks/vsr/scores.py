"""PSNR and SSIM as the field reports them: on 8-bit frames, with no border cropped, frame by frame."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from .scaling import luma

EPSILON = 1e-9
MAX_PSNR = 100.0
WINDOW, SIGMA = 11, 1.5
C1, C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2


def charbonnier(difference: Tensor) -> Tensor:
    """mean(sqrt(d^2 + 1e-9)), in float32 or better, since the constant vanishes in less."""
    difference = difference.to(torch.promote_types(difference.dtype, torch.float32))
    return (difference * difference + EPSILON).sqrt().mean()


def _psnr(squared_error: float) -> float:
    return min(MAX_PSNR, 10 * math.log10(255**2 / squared_error)) if squared_error else MAX_PSNR


def _blur(planes: Tensor) -> Tensor:
    """A Gaussian mean of each plane, wherever the window fits."""
    bell = (-((torch.arange(WINDOW, device=planes.device) - WINDOW // 2) ** 2) / (2 * SIGMA**2)).softmax(0)
    bell = bell.expand(len(planes), 1, 1, WINDOW)
    planes = planes[None].contiguous(memory_format=torch.channels_last)
    return functional.conv2d(functional.conv2d(planes, bell, groups=len(bell)), bell.mT, groups=len(bell))[0]


def _ssim(one: Tensor, other: Tensor) -> list[float]:
    """For each plane. It works on the sum and the centred difference, which float32 holds well enough."""
    if min(one.shape[1:]) < WINDOW:
        raise ValueError(f"SSIM needs frames of at least {WINDOW}x{WINDOW} pixels")
    total, gap = one + other - 255, one - other
    total, gap, total_squares, gap_squares = _blur(torch.cat([total, gap, total * total, gap * gap])).chunk(4)
    level, shift = (total + 255).square() + 2 * C1, gap.square()
    spread, noise = total_squares - total.square() + 2 * C2, gap_squares - shift
    return ((level - shift) * (spread - noise) / ((level + shift) * (spread + noise))).mean((1, 2)).tolist()


def _planes(frame: Tensor) -> Tensor:
    colours = frame.contiguous().float()
    return torch.cat([colours, 16 + luma(colours) / 255])


def frame_scores(output: Tensor, target: Tensor) -> dict[str, float]:
    """For two frames of bytes. `_y` marks luma."""
    one, other = _planes(output), _planes(target)
    *errors, error_y = (one - other).square().mean((1, 2)).tolist()
    *likeness, likeness_y = _ssim(one, other)
    return {"psnr": _psnr(fmean(errors)), "psnr_y": _psnr(error_y), "ssim": fmean(likeness), "ssim_y": likeness_y}


def mean_scores(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    rows = list(rows)
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def beside_bicubic(own: Mapping[str, float], plain: Mapping[str, float]) -> dict[str, float]:
    return {**own, **{f"bicubic_{name}": value for name, value in plain.items()}}
