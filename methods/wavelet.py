"""One level of the 3D wavelet transform over time, height and width, and FedVSR's loss on its seven high bands."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import pywt
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..tasks.vsr.scores import EPSILON, charbonnier
from .weights import widen


@lru_cache(maxsize=64)
def _analysis(wavelet: str, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The transform of one axis as a matrix `(length, low + high)`, with PyWavelets' own handling of the ends."""
    return torch.from_numpy(np.hstack(pywt.dwt(np.eye(length), wavelet))).to(device, dtype)


def bands(clips: Tensor, wavelet: str = "haar") -> Tensor:
    """From `(B, T, C, H, W)` to `(8, B, T', C, H', W')`: LLL, LLH, LHL, ... HHH, lettered by time, height and width."""
    clips = widen(clips)
    for axis in (1, 3, 4):
        matrix = _analysis(wavelet, clips.shape[axis], clips.dtype, clips.device)
        clips = (clips.movedim(axis, -1) @ matrix).movedim(-1, axis)
    halves: Tensor = clips.unflatten(4, (2, -1)).unflatten(3, (2, -1)).unflatten(1, (2, -1))
    return halves.permute(1, 4, 6, 0, 2, 3, 5, 7).flatten(0, 2)


def _corners(clips: Tensor) -> tuple[Tensor, ...]:
    """A view of each frame as `(2, 2, B, C, H / 2, W / 2)`, by place in the 2 x 2 blocks."""
    return torch.unflatten(torch.unflatten(clips, 4, (-1, 2)), 3, (-1, 2)).permute(1, 4, 6, 0, 2, 3, 5).unbind()


class _BlockLoss(torch.autograd.Function):
    """The loss for two taps and even sides, where one small product transforms all 2 x 2 x 2 blocks.

    Its cost is in passes over memory, so each pair of frames gives its loss and its gradient while it is in the cache.
    """

    @staticmethod
    def forward(context: Any, outputs: Tensor, targets: Tensor, filters: Tensor) -> Tensor:
        slopes = outputs.new_empty(outputs.shape)
        made, wanted, slope = _corners(outputs), _corners(targets), _corners(slopes)
        blocks = outputs.new_empty(2, *made[0].shape)
        rows = blocks.view(8, -1)
        high, total, floor = torch.empty_like(rows[1:]), outputs.new_zeros(()), outputs.new_full((), EPSILON)
        count = high.numel() * math.ceil(len(made) / 2)
        back = filters.T.contiguous() / count
        for first in range(0, len(made), 2):
            second = min(first + 1, len(made) - 1)  # an odd frame at the end pairs with itself
            for block, frame in zip(blocks, (first, second), strict=True):
                torch.sub(made[frame], wanted[frame], out=block)
            torch.mm(filters, rows, out=high)
            roots = torch.addcmul(floor, high, high, out=rows[1:]).sqrt_()
            total += roots.sum()
            torch.mm(back, high.div_(roots), out=rows)
            if first == second:
                blocks[0] += blocks[1]
            for block, frame in zip(blocks, range(first, second + 1), strict=False):
                for column in range(2):  # copying both at once would make the innermost loop two long
                    slope[frame][:, column] = block[:, column]
        context.save_for_backward(slopes)
        return total.div_(count)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = context.saved_tensors
        return slopes if gradient.is_cpu and gradient == 1 else slopes * gradient, None, None


def wavelet_loss(outputs: Tensor, targets: Tensor, wavelet: str = "haar") -> Tensor:
    """The transform is linear, so it is applied once, to the difference. Gradients go to the outputs alone."""
    outputs, targets = widen(outputs), targets.detach()
    pair = _analysis(wavelet, 2, outputs.dtype, outputs.device)
    if pair.shape != (2, 2) or outputs.shape[3] % 2 or outputs.shape[4] % 2:
        return charbonnier(bands(outputs - targets, wavelet)[1:])
    loss: Tensor = _BlockLoss.apply(outputs, targets, pair.kron(pair).kron(pair).T[1:])
    return loss
