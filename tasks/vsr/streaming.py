"""Upscales a clip of any length and size, in overlapping windows of time and overlapping tiles."""

from collections.abc import Iterable, Iterator
from itertools import product

import torch
from torch import Tensor, nn

from ...errors import InputError
from .options import VsrOptions
from .scaling import SCALE, to_bytes, to_floats

CONTEXT = 2
"""Frames at each end of a window that only inform the others."""
RIM, BLEND = 16, 16
"""Input pixels at a tile's inner edge that are thrown away, and those after them that fade into the next tile."""
OVERLAP = 2 * RIM + BLEND


def _tiles(length: int, tile: int) -> list[tuple[slice, Tensor]]:
    """Along one axis, each tile's input pixels and the weights of its output pixels, which sum to 1 over tiles."""
    count = max(1, -((OVERLAP - length) // (tile - OVERLAP)))
    # Even strides waste the least. As multiples of 8 they keep strided layers in step from tile to tile.
    stride = max(OVERLAP, -((OVERLAP - length) // (8 * count)) * 8)
    starts = range(0, max(1, length - OVERLAP), stride)
    fade = ((torch.arange(OVERLAP * SCALE) + 0.5 - RIM * SCALE) / (BLEND * SCALE)).clamp(0, 1)
    tiles = []
    for start in starts:
        stop = min(length, start + stride + OVERLAP)
        weights = torch.ones((stop - start) * SCALE)
        if start:
            weights[: len(fade)] *= fade
        if start != starts[-1]:
            weights[-len(fade) :] *= 1 - fade
        tiles.append((slice(start, stop), weights))
    return tiles


@torch.no_grad()
def run_model(model: nn.Module, clip: Tensor, device: torch.device, options: VsrOptions) -> Tensor:
    """The output on the CPU for one clip `(T, 3, h, w)`."""
    clip = clip.to(device)
    if options.repeat_frame:
        stills = (frame.expand(1, options.frames, -1, -1, -1).contiguous() for frame in clip)
        return torch.stack([model(still)[0, options.frames // 2] for still in stills]).float().cpu()
    output: Tensor = model(clip[None])[0]
    return output.float().cpu()


def _upscale_window(model: nn.Module, window: Tensor, keep: slice, device: torch.device, options: VsrOptions) -> Tensor:
    height, width = window.shape[-2:]
    result = torch.zeros(len(window[keep]), 3, height * SCALE, width * SCALE)
    for (rows, down), (columns, across) in product(_tiles(height, options.tile), _tiles(width, options.tile)):
        output = run_model(model, to_floats(window[..., rows, columns]), device, options)[keep]
        if not output.sum().isfinite():
            raise InputError("the model's output is not finite; train it again with a lower --lr")
        place = result[..., rows.start * SCALE : rows.stop * SCALE, columns.start * SCALE : columns.stop * SCALE]
        place.addcmul_(output, down[:, None] * across)
    return result


def upscale(model: nn.Module, frames: Iterable[Tensor], device: torch.device, options: VsrOptions) -> Iterator[Tensor]:
    """A frame of bytes for each frame of bytes. Every window is `options.window` long, if the clip is."""
    context = min(CONTEXT, options.window // 4)
    window: list[Tensor] = []
    waiting = 0  # how many frames at the window's end have not been given out
    for frame in frames:
        if len(window) == options.window and waiting >= options.window - context:
            keep = slice(len(window) - waiting, len(window) - context)
            yield from map(to_bytes, _upscale_window(model, torch.stack(window), keep, device, options))
            waiting = context
        window = [*window, frame][-options.window :]
        waiting += 1
    if waiting:
        yield from map(to_bytes, _upscale_window(model, torch.stack(window), slice(-waiting, None), device, options))
