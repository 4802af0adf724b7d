"""A data set of your own: the period of a pendulum, from its length and the angle that it swings to."""

import math

import torch
from torch.utils.data import Dataset


class Swings(Dataset):
    def __init__(self, seed, count=400):
        self.inputs = 0.2 + 1.3 * torch.rand(count, 2, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        length, angle = self.inputs[index].tolist()
        period = 2 * math.pi * math.sqrt(length / 9.81) * (1 + angle**2 / 16)
        return self.inputs[index], torch.tensor([period])
