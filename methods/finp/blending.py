"""Covey's additions to FinP. Each removes one thing that marks an update as its owner's, and none sends anything more.

balance   the node's label frequencies, which otherwise become part of its model
drift     the steady pull of its own records
average   the noise of its last few steps, which decides whose model is surest of a whole class
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from ...tasks.batches import take
from ..base import Site
from ..common.gradients import shared_parameters
from ..common.weights import widen

PRIOR_RECORDS = 256
PRIOR_STEPS = 10
FORGETTING = 0.02
"""Without it, the counterpart of a departed node's offsets would push the others for ever."""


def label_shift(site: Site) -> Tensor:
    """What to add to the round's first model's logits so that it predicts each class as often as the node has it.

    With that given during training, the model has no reason to learn it. The first rounds get less than all of it,
    so that the model does learn how common each class is in the federation as a whole.
    """
    chosen = torch.randperm(len(site.data.train), generator=site.generator("prior"))[:PRIOR_RECORDS]
    logits, targets = site.task.outputs(site.model.eval(), TensorDataset(*take(site.data.train, chosen)), site.device)
    wanted, shift = targets.bincount(minlength=logits.shape[1]).log1p(), torch.zeros(logits.shape[1])
    for _ in range(PRIOR_STEPS):
        shift += wanted - (logits + shift).softmax(1).sum(0).log1p()
    # What goes far beyond the node's own skew is an error of the model, which training should see and mend.
    skew = wanted - wanted.mean()
    shift = (shift - shift.mean()).clamp(skew.clamp(max=0) - skew.std(), skew.clamp(min=0) + skew.std())
    return shift.to(site.device).mul_(1 - 1 / site.round**1.5)


class TailAverage:
    """The mean of the parameters over a round's steps, where step t has weight about t squared.

    That mean lies three quarters of the way along a straight path, so it is stretched to lose no progress.
    """

    def __init__(self, model: nn.Module) -> None:
        self._live = [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]
        self._means = [widen(parameter).clone() for parameter in self._live]
        self._starts = [mean.clone() for mean in self._means]
        self._steps = 0

    def add(self) -> None:
        torch._foreach_lerp_(self._means, [widen(parameter) for parameter in self._live], 3 / (self._steps + 3))
        self._steps += 1

    def install(self) -> None:
        self.add()
        torch._foreach_copy_(self._live, torch._foreach_lerp(self._starts, self._means, 4 / 3))


def counter_step(site: Site) -> Callable[[], None]:
    """What to call at each step of training: theta <- theta + lr h."""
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
    """h <- (1 - FORGETTING) h + gain (theta_combined - theta_k) / (steps lr).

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
