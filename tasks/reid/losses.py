"""The identity loss and the batch-hard triplet loss (Hermans, Beyer and Leibe, 2017)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def triplet_loss(features: Tensor, identities: Tensor, margin: float) -> Tensor:
    """The mean over anchors of max(0, farthest of the same person - nearest of another + margin)."""
    features = features.float()
    squares = features.square().sum(1)
    distances = torch.addmm(squares[:, None] + squares, features, features.T, alpha=-2).clamp(min=1e-12).sqrt()
    same = identities[:, None] == identities
    farthest = distances.masked_fill(~same, 0).amax(1)
    nearest = distances.masked_fill(same, torch.inf).amin(1)
    return (farthest - nearest + margin).relu().mean()


class IdentityLoss(nn.Module):
    """Cross-entropy of a linear classifier over one node's people, plus the triplet loss at unit length.

    At their own length the features lie so far apart that the triplet term drowns the other, and learning is slower.
    """

    def __init__(self, width: int, people: int, margin: float) -> None:
        super().__init__()
        self.margin = margin
        self.classifier = nn.Linear(width, people, bias=False)
        nn.init.normal_(self.classifier.weight, std=0.001)

    def forward(self, features: Tensor, identities: Tensor) -> Tensor:
        features = features.float()
        named = functional.cross_entropy(self.classifier(features), identities)
        return named + triplet_loss(functional.normalize(features), identities, self.margin)
