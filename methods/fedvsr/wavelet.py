"""One level of the 3D wavelet transform over time, height and width, and FedVSR's loss on its seven high bands."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import pywt
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...tasks.vsr.scores import EPSILON, charbonnier
from ..common.tensors.weights import widen


@lru_cache(maxsize=64)
def _analysis(wavelet: str, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the transform of one axis as a matrix `(length, low + high)`, with PyWavelets' boundary handling."""
    return torch.from_numpy(np.hstack(pywt.dwt(np.eye(length), wavelet))).to(device, dtype)


def bands(clips: Tensor, wavelet: str = "haar") -> Tensor:
    """Transform clips `(B, T, C, H, W)` into bands `(8, B, T', C, H', W')`.

    The bands are LLL, LLH, LHL, ... HHH, lettered by time, height and width.
    """
    clips = widen(clips)
    for axis in (1, 3, 4):
        matrix = _analysis(wavelet, clips.shape[axis], clips.dtype, clips.device)
        clips = (clips.movedim(axis, -1) @ matrix).movedim(-1, axis)
    halves: Tensor = clips.unflatten(4, (2, -1)).unflatten(3, (2, -1)).unflatten(1, (2, -1))
    return halves.permute(1, 4, 6, 0, 2, 3, 5, 7).flatten(0, 2)


def _rows(clips: Tensor) -> tuple[Tensor, ...]:
    """Return a view of each frame as `(2, B, C, H / 2, W)`: its even rows and its odd rows."""
    return torch.unflatten(clips, 3, (-1, 2)).permute(1, 4, 0, 2, 3, 5).unbind()


class _HaarLoss(torch.autograd.Function):
    """The loss for a two-tap wavelet and even frame sizes, fused into few passes over memory, which is its main cost.

    Each pair of frames gives its loss and its gradient while it is in the cache. Two pixels side by side are read as
    one complex number, which a turn by 45 degrees takes to their low and high band, so one product does all three axes.
    """

    @staticmethod
    def forward(context: Any, outputs: Tensor, targets: Tensor, pair: Tensor) -> Tensor:
        filters = pair.kron(pair).T.contiguous() * torch.complex(pair[0, 0], -pair[1, 0])
        slopes = outputs.new_empty(outputs.shape)
        made, wanted, slope = _rows(outputs), _rows(targets), _rows(slopes)
        pixels, found = (outputs.new_empty(2, *made[0].shape) for _ in range(2))
        complex_pixels, complex_found = (each.view(4, -1).view(filters.dtype) for each in (pixels, found))
        count = pixels.numel() // 8 * math.ceil(len(made) / 2)  # values in a band
        back = filters.mH.resolve_conj().contiguous() / (7 * count)
        total, floor = outputs.new_zeros(()), outputs.new_full((), EPSILON)
        for first in range(0, len(made), 2):
            second = min(first + 1, len(made) - 1)  # an odd frame at the end pairs with itself
            for half, frame in zip(pixels, (first, second), strict=True):
                torch.sub(made[frame], wanted[frame], out=half)
            torch.mm(filters, complex_pixels, out=complex_found)
            complex_found[0].real.zero_()  # LLL, which now adds only the floor
            roots = torch.addcmul(floor, found, found, out=pixels).sqrt_()
            total += roots.sum()
            found.div_(roots)
            torch.mm(back, complex_found, out=complex_pixels)
            slope[first].copy_(pixels[0])
            (slope[second].copy_ if first < second else slope[second].add_)(pixels[1])
        context.save_for_backward(slopes)
        return (total / count - math.sqrt(EPSILON)) / 7

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = context.saved_tensors
        return slopes if gradient.is_cpu and gradient == 1 else slopes * gradient, None, None


def wavelet_loss(outputs: Tensor, targets: Tensor, wavelet: str = "haar") -> Tensor:
    """Return the Charbonnier loss on the high bands. Gradients go to the outputs alone.

    The transform is linear, so it is applied once, to the difference.
    """
    outputs, targets = widen(outputs), targets.detach()
    pair = _analysis(wavelet, 2, outputs.dtype, outputs.device)
    if pair.shape != (2, 2) or outputs.shape[3] % 2 or outputs.shape[4] % 2:
        return charbonnier(bands(outputs - targets, wavelet)[1:])
    loss: Tensor = _HaarLoss.apply(outputs, targets, pair)  # type: ignore[no-untyped-call]
    return loss
