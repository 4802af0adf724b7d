"""Robust Knowledge: a body-part branch that stays on the node, and guides the shared one through a fused feature.

f_p = BatchNorm(mean over the visible parts of W_part (the backbone's map, pooled over the part's region))
f = (1 - eta) f_g + eta f_p,   L = ID(f_g) + lambda_f ID(f) + lambda_p ID(f_p),   each ID with its own classifier
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...tasks.reid.losses import IdentityLoss
from ...tasks.reid.models import Embedder
from ...tasks.reid.regions import PARTS, is_visible

POINTS = 4
"""A region is read at this many places across and down."""
CHANNELS = (3, 32, 64, 128)


def pool(maps: Tensor, regions: Tensor) -> Tensor:
    """Return the mean of each map over each of its regions, with the axes image, part and channel."""
    steps = (torch.arange(POINTS, device=maps.device) + 0.5) / POINTS
    left, top, right, bottom = (2 * regions - 1)[..., None].unbind(2)
    across, down = torch.lerp(left, right, steps)[:, :, None], torch.lerp(top, bottom, steps)[..., None]
    grid = torch.stack(torch.broadcast_tensors(across, down), -1).flatten(2, 3)
    return functional.grid_sample(maps, grid, padding_mode="border", align_corners=False).mean(3).transpose(1, 2)


def _small_encoder() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(CHANNELS):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class PartBranch(nn.Module):
    """For a backbone that gives only a vector, it makes a map of its own from the image."""

    def __init__(self, model: Embedder, people: int, margin: float) -> None:
        super().__init__()
        channels = model.map_width or CHANNELS[-1]
        self.encoder = nn.Identity() if model.map_width else _small_encoder()
        self.projections = nn.Parameter(torch.randn(len(PARTS), channels, model.width) / channels**0.5)
        self.neck = nn.BatchNorm1d(model.width, affine=False)
        self.fused_loss = IdentityLoss(model.width, people, margin)
        self.own_loss = IdentityLoss(model.width, people, margin)

    def forward(self, maps_or_images: Tensor, regions: Tensor) -> Tensor:
        """Return f_p, for two or more images that each have a visible part."""
        visible = is_visible(regions)
        pooled = (
            pool(self.encoder(maps_or_images.float()), regions) * (visible / visible.sum(1, keepdim=True))[..., None]
        )
        features: Tensor = self.neck(pooled.flatten(1) @ self.projections.flatten(0, 1))
        return features
