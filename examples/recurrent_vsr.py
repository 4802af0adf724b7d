"""A recurrent upscaler: a hidden state runs forwards through the clip and another backwards.

covey run --task vsr --method fedvsr --data 'sites/{node}' --model examples/recurrent_vsr.py:Recurrent
"""

import torch
from torch import nn
from torch.nn import functional

from covey.tasks.vsr.scaling import bicubic


class Sweep(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.step = nn.Sequential(
            nn.Conv2d(2 * width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)
        )

    def forward(self, frames):
        state, states = torch.zeros_like(frames[0]), []
        for frame in frames:
            state = frame + self.step(torch.cat([frame, state], 1))
            states.append(state)
        return states


class Recurrent(nn.Module):
    """From (B, T, 3, h, w) to (B, T, 3, 4h, 4w), which is all that the task asks of a model."""

    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Conv2d(3, width, 3, padding=1, padding_mode="replicate")
        self.forwards, self.backwards = Sweep(width), Sweep(width)
        self.detail = nn.Conv2d(width, 16, 3, padding=1)
        # Filters that ignore flat colour and an output of zero: training starts from bicubic, and on edges.
        with torch.no_grad():
            self.embed.weight -= self.embed.weight.mean((2, 3), keepdim=True)
            for tensor in (self.embed.bias, *self.detail.parameters()):
                tensor.zero_()

    def forward(self, clips):
        frames = [self.embed(frame - 0.5) for frame in clips.unbind(1)]
        states = self.backwards(self.forwards(frames)[::-1])[::-1]
        return (
            bicubic(clips) + torch.stack([functional.pixel_shuffle(self.detail(state), 4) for state in states], 1) / 4
        )
