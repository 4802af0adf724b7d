"""Ordinary models from torch's own layers. Nothing in Covey knows of them."""

import torch
from torch import Tensor, nn

CLASSES, WORDS, LENGTH = 10, 500, 16


def conv() -> nn.Module:
    """For images of 16 by 16. It has GroupNorm, since DP-SGD cannot take BatchNorm."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, CLASSES))


class Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs + super().forward(inputs)).relu()


def resnet() -> nn.Module:
    def normed(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]

    layers: list[nn.Module] = []
    for inputs, width in ((3, 32), (32, 64), (64, 128)):
        block = Residual(*normed(width, width), nn.ReLU(), *normed(width, width))
        layers += [*normed(inputs, width, 1 if inputs == 3 else 2), nn.ReLU(), block]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, CLASSES))


class Transformer(nn.Module):
    def __init__(self, width: int = 48, depth: int = 2) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, width)
        self.places = nn.Parameter(torch.zeros(LENGTH, width))
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth))
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.words(tokens) + self.places).mean(1))


def transformer() -> nn.Module:
    return Transformer()


def transformer_4mb() -> nn.Module:
    return Transformer(128, 5)


def transformer_40mb() -> nn.Module:
    return Transformer(408, 5)
