"""Upscales a clip of any length and size, in overlapping windows of time and overlapping tiles."""

import math
from collections.abc import Callable, Iterable, Iterator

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


def _tiled(work: Callable[[Tensor], Tensor], frames: Tensor, axis: int, tile: int) -> Tensor:
    """The bytes that `work` makes of the frames, from pieces that overlap along one axis."""
    length = frames.shape[axis]
    if length <= tile:
        return work(frames)
    count = math.ceil((length - OVERLAP) / (tile - OVERLAP))
    # Even strides waste the least. As multiples of 8 they keep strided layers in step from tile to tile.
    stride = 8 * math.ceil((length - OVERLAP) / count / 8)
    fade = torch.arange(0.5, BLEND * SCALE).div(BLEND * SCALE).view(-1, *[1] * (frames.ndim - 1))
    for start in range(0, length - OVERLAP, stride):
        piece = work(frames.narrow(axis, start, min(length - start, stride + OVERLAP)))
        if not start:
            result = piece.new_empty(*piece.shape[:axis], length * SCALE, *piece.shape[axis + 1 :])
        piece, place, skip = piece.movedim(axis, 0), result.movedim(axis, 0)[start * SCALE :], 0
        if start:
            zone, skip = slice(RIM * SCALE, (RIM + BLEND) * SCALE), (RIM + BLEND) * SCALE
            place[zone] = place[zone].float().lerp_(piece[zone].float(), fade).round_()
        place[skip : len(piece)] = piece[skip:]
    return result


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
    def one_tile(frames: Tensor) -> Tensor:
        output = run_model(model, to_floats(frames), device, options)[keep]
        if not output.sum().isfinite():
            raise InputError("the model's output is not finite; train it again with a lower --lr")
        return to_bytes(output)

    return _tiled(lambda strip: _tiled(one_tile, strip, 3, options.tile), window, 2, options.tile)


def upscale(model: nn.Module, frames: Iterable[Tensor], device: torch.device, options: VsrOptions) -> Iterator[Tensor]:
    """A frame of bytes for each frame of bytes. Every window is `options.window` long, if the clip is."""
    context = min(CONTEXT, options.window // 4)
    window: list[Tensor] = []
    waiting = 0  # how many frames at the window's end have not been given out
    for frame in frames:
        if len(window) == options.window and waiting >= options.window - context:
            keep = slice(len(window) - waiting, len(window) - context)
            yield from _upscale_window(model, torch.stack(window), keep, device, options)
            waiting = context
        window = [*window, frame][-options.window :]
        waiting += 1
    if waiting:
        yield from _upscale_window(model, torch.stack(window), slice(-waiting, None), device, options)
