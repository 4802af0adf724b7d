"""Covey's addition to FinP: each node cancels the pull of its own records, which is what marks an update as its own.

after a round   h <- (1 - FORGETTING) h + gain (theta_combined - theta_k) / (S lr),  for S steps
each step       theta <- theta + lr h

The h of all nodes roughly sum to zero, so the combined model still learns from everyone. Nothing more is sent.
"""

from collections.abc import Callable

import torch

from ..base import Site
from ..gradients import shared_parameters
from ..weights import widen

FORGETTING = 0.05
"""Without it, what a node that has left once cancelled would push the others for ever."""


def counter_step(site: Site) -> Callable[[], None]:
    """What to call at each step of this round's training."""
    parameters, offsets = shared_parameters(site), site.memory.get("offsets", {})
    pairs = [(parameters[name].detach(), offset.to(parameters[name])) for name, offset in offsets.items()]

    def step() -> None:
        for parameter, offset in pairs:
            parameter.add_(offset, alpha=site.lr)

    return step


def remember_upload(site: Site, steps: float) -> None:
    trained = {name: value.detach().to("cpu", copy=True) for name, value in shared_parameters(site).items()}
    site.memory["upload"] = {"round": site.round, "steps": steps, "tensors": trained}


def learn_offsets(site: Site, gain: float) -> None:
    """Compare the upload with the combined model, which is now in `site.weights`."""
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
