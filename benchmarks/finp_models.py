"""Small models for the privacy comparison. They have no BatchNorm, so that DP-SGD trains the same ones."""

import torch
from torch import nn

# Where each value of a 3 x 32 x 32 image goes, so that every tile, and every 2 x 2 group of tiles, lies in one piece.
TILED = torch.arange(3072).reshape(3, 4, 2, 4, 4, 2, 4).permute(1, 4, 2, 5, 0, 3, 6).flatten()


def har(inputs, classes):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, classes))


class Tiles(nn.Module):
    """Two convolutions whose windows do not overlap, written as linear layers, which are quicker at this size."""

    def __init__(self, classes):
        super().__init__()
        self.fine = nn.Linear(3 * 4 * 4, 16)
        self.coarse = nn.Linear(16 * 2 * 2, 32)
        self.head = nn.Linear(32 * 4 * 4, classes)

    def forward(self, images):
        count = len(images)
        tiles = images.flatten(1).gather(1, TILED.to(images.device).expand(count, -1)).mul_(4).sub_(2)
        fine = self.fine(tiles.view(count, 64, -1)).relu()
        return self.head(self.coarse(fine.view(count, 16, -1)).relu().flatten(1))
