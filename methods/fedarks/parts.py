"""Robust Knowledge: a body-part branch that stays on the node, and guides the shared one through a fused feature.

f_p = BatchNorm(mean over the visible parts of encoder(part)),   f = (1 - eta) f_g + eta f_p
L = ID(f_g) + lambda_f ID(f) + lambda_p ID(f_p),   each ID with a classifier of its own
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...tasks.reid.losses import IdentityLoss
from ...tasks.reid.regions import is_visible

CHANNELS = (3, 32, 64, 128)


def crop(images: Tensor, regions: Tensor, side: int) -> Tensor:
    """Each region of each image, resampled to a square: images by parts by channels by side by side."""
    steps = (torch.arange(side, device=images.device) + 0.5) / side
    left, top, right, bottom = (2 * regions - 1)[..., None].unbind(2)
    across, down = torch.broadcast_tensors(
        torch.lerp(left, right, steps)[:, :, None], torch.lerp(top, bottom, steps)[:, :, :, None]
    )
    grid = torch.stack([across, down], -1).flatten(1, 2)
    sampled = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return torch.unflatten(sampled, 2, (-1, side)).transpose(1, 2)


class PartBranch(nn.Module):
    def __init__(self, width: int, people: int, margin: float) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(CHANNELS):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        self.encoder = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS[-1], width))
        self.neck = nn.BatchNorm1d(width, affine=False)
        self.fused_loss = IdentityLoss(width, people, margin)
        self.own_loss = IdentityLoss(width, people, margin)

    def forward(self, images: Tensor, regions: Tensor) -> Tensor:
        """f_p, for two or more images that each have a visible part."""
        visible = is_visible(regions)
        encoded = self.encoder(crop(images, regions, images.shape[2] // 4)[visible])
        each = encoded.new_zeros(*visible.shape, encoded.shape[1]).index_put((visible,), encoded)
        features: Tensor = self.neck(each.sum(1) / visible.sum(1, keepdim=True))
        return features
