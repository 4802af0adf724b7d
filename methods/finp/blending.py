"""Covey's additions to FinP. Each removes one thing that marks an update as its owner's, and none sends anything more.

balance   the node's label frequencies, which otherwise become part of its model (see balance.py)
drift     the steady pull of its own records
average   the noise of its last few steps, which decides whose model is surest of a whole class
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..base import Site
from ..common.gradients import shared_parameters
from ..common.tensors.weights import widen

TAIL_AVERAGE = "tail average"
FORGETTING = 0.02
"""The offsets decay by this share in each round. Otherwise they would stop summing to zero for good if a node left."""


class TailAverage:
    """The mean of the parameters over a round's steps, where step t has weight about t squared.

    That mean lies three quarters of the way along a straight path, so it is stretched to lose no progress.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._live = [parameter for parameter in site.model.parameters() if parameter.requires_grad]
        self._starts = [value.clone() for value in self._values()]
        # A checkpoint within the round holds `memory`.
        site.memory[TAIL_AVERAGE] = {"means": [start.clone() for start in self._starts], "steps": 0}

    def _values(self) -> list[Tensor]:
        return [widen(parameter.detach()) for parameter in self._live]

    def add(self) -> None:
        """Take the parameters, as they are now, into the mean."""
        state = self._site.memory[TAIL_AVERAGE]
        torch._foreach_lerp_(state["means"], self._values(), 3 / (state["steps"] + 3))
        state["steps"] += 1

    @torch.no_grad()
    def install(self) -> None:
        """Give the model the stretched mean."""
        self.add()
        means = self._site.memory.pop(TAIL_AVERAGE)["means"]
        torch._foreach_copy_(list(self._live), torch._foreach_lerp(self._starts, means, 4 / 3))


def offset_step(site: Site) -> Callable[[], None]:
    """Return the function to call at each step of training: theta <- theta + lr h, at that step's rate."""
    parameters, offsets = shared_parameters(site), site.memory.get("offsets", {})
    pairs = [(parameters[name], offset.to(parameters[name])) for name, offset in offsets.items()]

    @torch.no_grad()
    def step() -> None:
        for parameter, offset in pairs:
            parameter.add_(offset, alpha=site.optimiser.param_groups[0]["lr"])

    return step


def remember_upload(site: Site) -> None:
    """Keep the trained parameters for `learn_offsets`. A step of the warm-up counts as part of one."""
    trained = {name: value.detach().to("cpu", copy=True) for name, value in shared_parameters(site).items()}
    steps = math.fsum(rates[0] / site.lr for rates in site.progress.rates)
    site.memory["upload"] = {"round": site.round, "steps": steps, "tensors": trained}


def learn_offsets(site: Site, gain: float) -> None:
    """Update the offsets: h <- (1 - FORGETTING) h + gain (theta_combined - theta_k) / (steps lr).

    The h of all nodes roughly sum to zero, so the combined model still learns from everyone.
    """
    upload = site.memory.pop("upload", None)
    if upload is None or upload["round"] != site.round or not upload["steps"]:
        return
    before, rate = site.memory.get("offsets", {}), gain / (upload["steps"] * site.lr)
    offsets = {
        name: (1 - FORGETTING) * before.get(name, 0.0) + rate * (widen(site.weights.tensors[name]) - widen(trained))
        for name, trained in upload["tensors"].items()
    }
    # One diverged round must not spoil all later ones.
    site.memory["offsets"] = offsets if all(torch.isfinite(offset).all() for offset in offsets.values()) else {}
