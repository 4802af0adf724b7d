"""FedVSR (Dehaghi et al., 2026): a wavelet loss on the clients, and aggregation that leans towards low losses.

each client minimises   L = L_task + lambda Charbonnier(the high bands of output - target)
in round r of T         s = 1 - r / T,   l_k = L_k^-s / sum_j L_j^-s
                        H = sqrt(sum_k (sqrt(l_k) - sqrt(1 / K))^2 / 2),   m = max(0, (H - tau) / (1 - tau))
the leader sets         theta = sum_k ((1 - m) / K + m l_k) theta_k
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import pywt
from pydantic import Field, field_validator
from torch import Tensor

from ...panels import Lines, Panel, RunView, by_round, weights_by_round
from ...settings import SettingError
from ...tasks.base import Batch
from ..base import Method, Outcome, Site, Update
from ..mixing import RunningMean
from .wavelet import wavelet_loss

LOSS_FLOOR = 1e-12


def leaning(shares: Mapping[str, float], threshold: float) -> tuple[float, float]:
    """H, the shares' Hellinger distance from equal ones, and m."""
    distance = math.sqrt(sum((math.sqrt(share) - len(shares) ** -0.5) ** 2 for share in shares.values()) / 2)
    return distance, max(0.0, (distance - threshold) / (1 - threshold))


class FedVsr(Method):
    name = "fedvsr"
    modes = ("leader", "gossip")
    defaults: ClassVar[dict[str, Any]] = {"optimiser.fresh": True}

    wavelet_weight: float = Field(1.0, ge=0)
    """lambda, the weight of the wavelet loss; 0 switches it off."""
    wavelet: str = "haar"
    """Any discrete wavelet of PyWavelets."""
    loss_aware: bool = True
    """Whether to aggregate by losses. If not, models are weighed by the size of their data, as in FedAvg."""
    threshold: float = Field(0.05, ge=0, lt=1)
    """tau: losses whose shares are within this Hellinger distance of equal give a plain mean."""
    fade: bool = True
    """Whether s falls to 0 over the run. If not, it stays 1."""

    @field_validator("wavelet")
    @classmethod
    def _is_discrete(cls, wavelet: str) -> str:
        if wavelet.lower() not in pywt.wavelist(kind="discrete"):
            raise ValueError("should be a discrete wavelet of PyWavelets, such as haar, db2 or sym4")
        return wavelet.lower()

    def check(self, site: Site) -> None:
        if self.wavelet_weight and getattr(site.data.train[0][1], "ndim", 0) != 4:
            raise SettingError(
                "method", "fedvsr's wavelet loss needs video as targets; use --task vsr, or fedvsr.wavelet_weight=0"
            )

    def unused_settings(self, site: Site) -> dict[str, str]:
        unused = {} if self.wavelet_weight else self._given("wavelet", unused_because="wavelet_weight is 0")
        if not self.loss_aware:
            unused |= self._given("threshold", "fade", unused_because="loss_aware is false")
        return unused

    def loss(self, site: Site, batch: Batch) -> Tensor:
        inputs, targets = batch
        outputs = site.model(inputs)
        loss = self.criterion(site)(outputs, targets)
        if self.wavelet_weight:
            return loss + self.wavelet_weight * wavelet_loss(outputs, targets, self.wavelet)
        return loss

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        if not self.loss_aware:
            return super().combine(site, updates)
        exponent = max(0.0, 1 - site.round / site.rounds) if self.fade else 1.0
        # m is known only once all are in, so two means are kept and blended, and no update need be held.
        plain, by_loss = RunningMean(site.start), RunningMean(site.start)
        judgements: dict[str, dict[str, object]] = {}
        for update in updates:
            loss = update.notes.get("loss", -1.0)
            if loss >= 0 and update.notes.get("steps"):
                plain.add(update.name, update.weights, 1.0)
                by_loss.add(update.name, update.weights, max(loss, LOSS_FLOOR) ** -exponent)
                judgements[update.name] = {"loss": loss}
            elif update.samples:
                judgements[update.name] = {"trust": 0.0, "reason": "it took no step, or its loss is negative"}
            del update  # frees its buffer while the next one arrives
        (even, _), (leaned, shares) = plain.result(), by_loss.result()
        if not shares:
            return Outcome(site.start, {}, judgements=judgements)
        distance, lean = leaning(shares, self.threshold)
        blend = RunningMean(site.start)
        blend.add("even", even, 1 - lean)
        blend.add("leaned", leaned, lean)
        for name in shares:
            judgements[name] |= {"hellinger": distance, "lean": lean}
        used = {name: (1 - lean) / len(shares) + lean * share for name, share in shares.items()}
        return Outcome(blend.result()[0], used, judgements=judgements)

    def panels(self, run: RunView) -> Iterable[Panel]:
        losses, weights = by_round(run, "training", "loss"), weights_by_round(run)
        figures = [Lines("Training loss", losses), Lines("Weight in the mean", weights)]
        yield Panel("FedVSR", "A lower loss earns more weight, by less and less as the run goes on.", figures)
