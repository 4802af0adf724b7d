"""One level of the 3D wavelet transform over time, height and width, and FedVSR's loss on its seven high bands."""

from functools import cache, lru_cache

import numpy as np
import pywt
import torch
from torch import Tensor

from ..tasks.vsr.scores import charbonnier
from .weights import widen


@lru_cache(maxsize=64)
def _analysis(wavelet: str, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The transform of one axis as a matrix `(length, low + high)`, with PyWavelets' own handling of the ends."""
    return torch.from_numpy(np.hstack(pywt.dwt(np.eye(length), wavelet))).to(device, dtype)


@cache
def _has_two_taps(wavelet: str) -> bool:
    return bool(pywt.Wavelet(wavelet).dec_len == 2)


def _by_blocks(clips: Tensor, wavelet: str) -> Tensor:
    """With two taps each 2 x 2 x 2 block stands alone, and one small product transforms them all."""
    for axis in (1, 3, 4):
        if clips.shape[axis] % 2:
            clips = torch.cat([clips, clips.narrow(axis, -1, 1)], axis)
    batch, frames, channels, height, width = clips.shape
    blocks = clips.reshape(batch, frames // 2, 2, channels, height // 2, 2, width // 2, 2)
    blocks = blocks.permute(2, 5, 7, 0, 1, 3, 4, 6)
    pair = _analysis(wavelet, 2, clips.dtype, clips.device)
    return (pair.kron(pair).kron(pair).T @ blocks.reshape(8, -1)).view(8, *blocks.shape[3:])


def bands(clips: Tensor, wavelet: str = "haar") -> Tensor:
    """From `(B, T, C, H, W)` to `(8, B, T', C, H', W')`: LLL, LLH, LHL, ... HHH, lettered by time, height and width."""
    clips = widen(clips)
    if _has_two_taps(wavelet):
        return _by_blocks(clips, wavelet)
    for axis in (1, 3, 4):
        matrix = _analysis(wavelet, clips.shape[axis], clips.dtype, clips.device)
        clips = (clips.movedim(axis, -1) @ matrix).movedim(-1, axis)
    halves: Tensor = clips.unflatten(4, (2, -1)).unflatten(3, (2, -1)).unflatten(1, (2, -1))
    return halves.permute(1, 4, 6, 0, 2, 3, 5, 7).flatten(0, 2)


def wavelet_loss(residual: Tensor, wavelet: str = "haar") -> Tensor:
    """The transform is linear, so the bands of output minus target are the differences of their bands."""
    return charbonnier(bands(residual, wavelet)[1:])
