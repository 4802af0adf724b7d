"""The built-in upscalers: bicubic, plus detail that is worked out at the low resolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...errors import InputError
from ..common.plugins import is_user_code, load_object
from .motion import CLUES, GRID, clues, smooth
from .scaling import LUMA, SCALE, bicubic, luma

INPUT_GAIN, OUTPUT_GAIN = 2.0, 0.25
"""Size the first steps so that Adam can start at a high rate."""


def _convolution(inputs: int, outputs: int, side: int = 3) -> nn.Conv2d:
    # With no biases, twice the contrast gives twice the detail, so soft footage teaches sharp footage too.
    return nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False)


class Upscaler(nn.Module):
    """A residual network on each frame's fine structure and on the clues from `reach` frames before and after it.

    It starts out as exactly bicubic. Without `colour` it adds brightness detail only, which is most of what is seen.
    """

    def __init__(self, width: int, blocks: int, reach: int, colour: bool = False) -> None:
        super().__init__()
        self.reach, self.colour = reach, colour
        channels = 3 if colour else 1
        self.head = _convolution(channels + CLUES, width, 5)
        self.blocks = nn.ModuleList(
            nn.Sequential(_convolution(width, width), nn.ReLU(inplace=True), _convolution(width, width))
            for _ in range(blocks)
        )
        self.tail = _convolution(width, channels * SCALE**2)
        nn.init.zeros_(self.tail.weight)

    def forward(self, clips: Tensor) -> Tensor:
        height, width = clips.shape[-2:]
        frames = functional.pad(clips.flatten(0, 1).float(), (0, -width % GRID, 0, -height % GRID), mode="replicate")
        grey = luma(frames) / sum(LUMA)
        picture = frames if self.colour else grey
        seen = torch.cat([picture - smooth(smooth(picture)), clues(grey.unflatten(0, clips.shape[:2]), self.reach)], 1)
        seen = seen[..., :height, :width] * INPUT_GAIN
        features = self.head(seen.to(self.head.weight.dtype, memory_format=torch.channels_last))
        for block in self.blocks:
            features = features + block(features)
        detail = functional.pixel_shuffle(self.tail(features).contiguous() * OUTPUT_GAIN, SCALE)
        return bicubic(clips.float()) + torch.unflatten(detail, 0, clips.shape[:2])


PRESETS = {"tiny": (16, 2, 3, False), "small": (32, 2, 3, False), "large": (96, 16, 4, True)}


def build_model(name: str) -> nn.Module:
    if is_user_code(name):
        model: nn.Module = load_object(name)()
        return model
    if name.lower() not in PRESETS:
        raise InputError(f"unknown model {name!r} for video; use {', '.join(PRESETS)}, or file.py:callable")
    return Upscaler(*PRESETS[name.lower()])
