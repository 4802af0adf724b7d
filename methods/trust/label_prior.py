"""Keeps a node's label frequencies in its own model and out of the one that it sends.

By Bayes' rule, models for the same classes at other frequencies differ by log(frequency) in their logits. A node
adds that to its last bias and takes it out of each update, so that skewed nodes train, and share, the same model.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..base import Site
from ..common.filtering import Probe
from ..common.weights import Weights


@dataclass(frozen=True)
class LabelPrior:
    bias: str
    """The name of the tensor that is added to the logits."""
    shift: Tensor

    @classmethod
    def of(cls, site: Site) -> "LabelPrior | None":
        kept = site.memory.get("prior")
        return cls(**kept) if kept else None

    def add_to(self, weights: Weights, sign: int = 1) -> Weights:
        weights.tensors[self.bias].add_(self.shift, alpha=sign)
        return weights


def install_prior(site: Site) -> None:
    """Put the prior into the weights that are about to be trained, if the model ends in a shared bias."""
    site.memory["prior"] = None
    probe = Probe.draw(site, site.data.train, 2)
    with torch.no_grad():
        logits = probe.outputs(site.weights).float().cpu()
        classes = logits.shape[1]
        shared = site.weights.tensors
        names = [name for name, value in site.model.named_parameters() if value.shape == (classes,) and name in shared]
        if not names:
            return
        # A shape proves nothing, so see whether moving this tensor moves the logits alike.
        trial = LabelPrior(names[-1], torch.linspace(-1, 1, classes))
        moved = probe.outputs(trial.add_to(site.weights.clone())).float().cpu()
        site.binding.load(site.weights)
    if not torch.allclose(moved.log_softmax(1), (logits + trial.shift).log_softmax(1), rtol=0.02, atol=0.05):
        return
    batches = site.task.batches(site.data.train, site.batch_size, site.generator("prior"))
    if not (seen := [targets for _, targets in batches]):
        return
    log_counts = torch.cat(seen).bincount(minlength=classes).log1p()
    prior = LabelPrior(trial.bias, log_counts - log_counts.mean())
    site.binding.load(prior.add_to(site.weights))  # on a GPU the model holds a copy
    site.memory["prior"] = vars(prior)
