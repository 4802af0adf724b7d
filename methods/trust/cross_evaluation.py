"""Cross-evaluation: how much of the own model's skill another model shows on a node's own data.

With classes, skill is the probability given to the true class, less what the same predictions would earn on
shuffled labels. A model that guesses has none, however certain it is, and one for conflicting labels has less.
A task that gives a sample no class, or several, is judged by its loss.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..base import Site
from ..common.evidential import concentration, vacuity
from ..common.probe import Probe
from ..common.tensors.weights import Weights
from ..composition.filtering import distance, l2_norm
from .label_prior import LabelPrior

LEAST_SKILL = 0.01
"""Skill below this is nothing to measure others by."""
MOST_BLUFF = 0.5
"""How far a model's belief in its answers may exceed their accuracy."""
FADING = 0.9
"""The share of the own model's best skill that still sets the standard a round later."""


@dataclass(frozen=True)
class Grade:
    merit: float
    """From 0, for a model that knows nothing about this data, to 1, for one that is as good as the own."""
    numbers: dict[str, float] = field(default_factory=dict)
    objection: str | None = None
    """Why the model was given no merit at all, if it was ruled out."""


def dirichlet(logits: Tensor) -> Tensor:
    """The alpha of a model that was trained by softmax, whose logits mean nothing but their differences."""
    logits = logits.float()
    return concentration(logits - logits.mean(-1, keepdim=True), "exp")


def _draw(site: Site, size: int) -> Probe:
    """Validation rows, topped up with training rows: to a neighbour's latest work those are just as new."""
    validation, train = site.data.validation, site.data.train
    if not site.task.classifies or not len(validation):
        return Probe.draw(site, validation if len(validation) else train, size)
    first = Probe.draw(site, validation, size // 2)
    return first + Probe.draw(site, train, size - len(first))


class CrossEvaluation:
    """Grades the models of one round, each with one forward pass over the same rows."""

    def __init__(self, site: Site, own: Weights, rows: int, radius: float, standard: float = 0.0) -> None:
        self._probe = _draw(site, rows)
        self._own = own
        self._radius = radius * l2_norm(own.vector())
        prior = LabelPrior.of(site)
        self._shift = prior.shift.to(site.device) if prior else 0.0
        own_logits = self._probe.logits_by_sample(own)
        self._classifies = own_logits is not None
        if own_logits is not None:
            logits, classes = own_logits
            truth = one_hot(classes, logits.shape[1]).float()
            self._surprise = truth - truth.mean(0)
            skill = self._skill(logits)[0]
            # One unlucky round of the own training must not lower the bar.
            self.standard = max(FADING * standard, skill if math.isfinite(skill) else 0.0)
        else:
            self._own_loss = self._probe.loss(own)
            self.standard = 0.0

    def grade(self, weights: Weights) -> Grade:
        apart = distance(weights, self._own)
        if apart > self._radius:
            return Grade(0, {"distance": apart, "radius": self._radius}, "it is too far from the own model to mix")
        grade = self._by_evidence(weights) if self._classifies else self._by_loss(weights)
        return grade if all(map(math.isfinite, grade.numbers.values())) else Grade(0, {}, "its outputs are not finite")

    def _skill(self, logits: Tensor) -> tuple[float, float]:
        """The mean over the rows, and its standard error."""
        spread, mean = torch.std_mean((logits.float().softmax(1) * self._surprise).sum(1), correction=0)
        return float(mean), float(spread) / math.sqrt(len(logits))

    def _by_evidence(self, weights: Weights) -> Grade:
        pair = self._probe.logits_by_sample(weights)
        assert pair is not None
        logits, classes = pair[0] + self._shift, pair[1]
        skill, error = self._skill(logits)
        alpha = dirichlet(logits)
        belief = float(((alpha.amax(1) - 1) / alpha.sum(1)).mean())
        accuracy = int((logits.argmax(1) == classes).sum()) / len(logits)
        numbers = {"skill": skill, "accuracy": accuracy, "belief": belief, "vacuity": float(vacuity(alpha).mean())}
        if belief - accuracy > MOST_BLUFF:
            return Grade(0, numbers, "it is certain and wrong")
        # The fewer the rows, the more doubt, and a neighbour gets the benefit of it.
        doubt = error + LEAST_SKILL
        return Grade(min(1, max(0, (skill + doubt) / (self.standard + doubt))), numbers)

    def _by_loss(self, weights: Weights) -> Grade:
        loss, own = self._probe.loss(weights), self._own_loss
        merit = (abs(own) / (abs(own) + loss - own)) ** 2 if loss > own else 1.0
        return Grade(merit, {"loss": loss})
