import torch
from pendulum import Swings  # a file beside this one
from torch import nn

from covey.tasks.base import Task


class Period(Task):
    higher_is_better = {"mae": False}

    def data(self, node):
        return self.divide(Swings(seed=self.setup.nodes.index(node)), node)

    def model(self):
        return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))

    def loss(self, outputs, targets):
        return nn.functional.smooth_l1_loss(outputs, targets)

    def metrics(self, outputs, targets):
        return {"mae": (outputs - targets).abs().mean()}

    def optimiser(self, parameters, lr):
        return torch.optim.RMSprop(parameters, lr)
