import numpy as np
import torch
from task import Period
from torch.utils.data import TensorDataset

from covey.panels import Panel, Table


class FullPeriod(Period):
    def read(self, path):
        rows = torch.from_numpy(np.loadtxt(path, np.float32, delimiter=",", skiprows=1, ndmin=2))
        return TensorDataset(rows[:, :2], rows[:, 2:])

    def panels(self, run):
        node = run.finished_node()
        outputs, targets = self.outputs(run.model(node), run.data(node).test, "cpu")
        worst = torch.cat([targets, outputs], 1)[(outputs - targets).abs().flatten().topk(5).indices]
        yield Panel("Worst predictions", f"On node {node}'s test data.", [Table("", ["true", "predicted"], worst)])
