"""MURMURA (Rangwala, Sinnott and Buyya), as published: evidential training and pass-or-fail trust.

s_j    = (1 - u_j) (w_a a_j + 1 - w_a) exp(-max(0, u_j - tau_u))    from j's vacuity and accuracy on own data
tau(t) = tau_0 (1 - gamma exp(-kappa t / T))
theta  = omega theta + (1 - omega) sum_j s_j theta_j / sum_j s_j    over the neighbours with s_j >= tau(t)
"""

import math
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, model_validator
from torch import Tensor

from ..settings import SettingError
from .base import Method, Outcome, Site, Update
from .common.evidential import Evidence, concentration, evidential_loss, uncertainties, vacuity
from .common.fast_step import Criterion
from .common.filtering import Neighbourhood, Probe

AUTHORS_RUNS = {
    "self_weight": 0.6,
    "accuracy_weight": 0.7,
    "threshold": 0.1,
    "min_threshold": 0.05,
    "vacuity_limit": 0.5,
    "smoothing": 0.3,
}


class Murmura(Method):
    name = "murmura"
    modes = ("gossip", "async")

    preset: Literal["paper", "code"] = "paper"
    """Where the other defaults come from: the `paper`'s text, or the authors' `code` behind its table."""
    self_weight: float = Field(0.5, ge=0, le=1)
    """The own model's share of the mix (omega)."""
    accuracy_weight: float = Field(0.5, ge=0, le=1)
    """How much accuracy counts in a score (w_a)."""
    threshold: float = Field(0.3, ge=0, le=1)
    """The limit that the pass mark rises towards (tau_0)."""
    min_threshold: float = Field(0.0, ge=0, le=1)
    """A floor under the pass mark."""
    leniency: float = Field(0.5, ge=0, le=1)
    """The share of the threshold that is waived in the first round (gamma)."""
    tightening: float = Field(1.0, ge=0)
    """How fast that leniency fades (kappa)."""
    vacuity_limit: float = Field(0.7, ge=0, le=1)
    """The epistemic uncertainty above which a score is cut further (tau_u)."""
    smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of a neighbour's previous score in its new one."""
    kl_weight: float = Field(0.1, ge=0)
    """The weight of the loss's KL term, reached half-way through the rounds (lambda_max)."""
    evidence: Evidence = "softplus"
    """How logits become evidence: `softplus`, as behind the published figures, or `exp`, as in the paper's text."""
    samples: int = Field(100, ge=1)
    """The most validation samples that a neighbour is scored on."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return AUTHORS_RUNS | values if values.get("preset") == "code" else values

    def check(self, site: Site) -> None:
        if not site.task.classifies:
            raise SettingError("method", "murmura needs a task with classes; use trust, which judges by the loss")
        if not len(site.data.validation):
            site.task.notices.append(f"node {site.name} has no validation samples to judge by, and will train alone")

    def unused_settings(self, site: Site) -> dict[str, str]:
        if self.min_threshold >= self.threshold:
            return self._given("leniency", "tightening", unused_because="min_threshold is the pass mark in every round")
        return {} if self.leniency else self._given("tightening", unused_because="leniency is 0")

    def criterion(self, site: Site) -> Criterion:
        penalty = self.kl_weight * min(1, (site.round - 1) / max(1, site.rounds / 2))
        return lambda logits, targets: evidential_loss(logits, targets, penalty, self.evidence)

    def score(self, vacuity: float, accuracy: float) -> float:
        skill = self.accuracy_weight * accuracy + 1 - self.accuracy_weight
        return (1 - vacuity) * skill * math.exp(-max(0, vacuity - self.vacuity_limit))

    def pass_mark(self, progress: float) -> float:
        mark = self.threshold * (1 - self.leniency * math.exp(-self.tightening * min(1, progress)))
        return max(mark, self.min_threshold)

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        neighbours = Neighbourhood(site, updates)
        probe = Probe.draw(site, site.data.validation, self.samples) if len(site.data.validation) else None
        mark = self.pass_mark((site.round - 1) / site.rounds)
        scores = site.memory.setdefault("scores", {})
        for update in neighbours:
            if probe is None:
                neighbours.reject(update, "there are no validation samples to judge by")
                continue
            logits = probe.outputs(update.weights)
            if not logits.isfinite().all():
                scores[update.name] = 0.0
                neighbours.reject(update, "its outputs are not finite")
                continue
            doubt = float(vacuity(concentration(logits, self.evidence)).mean())
            accuracy = int((logits.argmax(1) == probe.targets).sum()) / len(logits)
            score = self.score(doubt, accuracy)
            score = scores[update.name] = score + self.smoothing * (scores.get(update.name, score) - score)
            numbers = {"score": score, "threshold": mark, "vacuity": doubt, "accuracy": accuracy}
            if score >= mark:
                neighbours.accept(update, "its score reaches the threshold", score, **numbers)
            else:
                neighbours.reject(update, "its score is below the threshold", **numbers)
        return neighbours.outcome(self.self_weight)

    def explain(self, logits: Tensor) -> dict[str, Tensor]:
        return uncertainties(concentration(logits, self.evidence))
