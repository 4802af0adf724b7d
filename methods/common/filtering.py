"""What the methods that judge their neighbours have in common: local samples to judge on, and the final mix."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...activity import note_step
from ...tasks.base import SCORING_BATCH, Json, Samples, take
from ..base import Outcome, Site, Update
from ..mixing import RunningMean
from .weights import Weights

FAR = torch.finfo(torch.float32).max
FLOATS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Probe:
    """Some of a node's own samples, drawn once a round so that every model meets the same ones."""

    site: Site
    inputs: Tensor
    targets: Tensor

    @classmethod
    def draw(cls, site: Site, samples: Samples, limit: int) -> "Probe":
        inputs, targets = take(samples, torch.randperm(len(samples), generator=site.generator("probe"))[:limit])
        return cls(site, inputs.to(site.device), targets.to(site.device))

    def outputs(self, weights: Weights) -> Tensor:
        note_step()
        model = self.site.model_with(weights)
        size = SCORING_BATCH if self.site.task.classifies else self.site.batch_size
        if len(self.inputs) <= size:
            outputs: Tensor = model(self.inputs)
            return outputs
        return torch.cat([model(inputs) for inputs in self.inputs.split(size)])

    def loss(self, weights: Weights) -> float:
        return float(self.site.task.loss(self.outputs(weights), self.targets))


class Neighbourhood:
    """Iterates once over the neighbours' updates, and mixes those accepted with the own model."""

    def __init__(self, site: Site, updates: Iterable[Update]) -> None:
        self._site = site
        self._updates = updates
        self._accepted = RunningMean(site.start)
        self._judgements: dict[str, Json] = {}
        self.own = own_weights(site)

    def __iter__(self) -> Iterator[Update]:
        return (update for update in self._updates if update.name != self._site.name)

    def accept(self, update: Update, reason: str, trust: float = 1.0, **numbers: float) -> None:
        self._accepted.add(update.name, update.weights, trust)
        self._judgements[update.name] = {"trust": trust, "reason": reason, **numbers}

    def reject(self, update: Update, reason: str, **numbers: float) -> None:
        self.accept(update, reason, 0.0, **numbers)

    def outcome(self, self_weight: float) -> Outcome:
        """theta <- self_weight * theta + (1 - self_weight) * the accepted models' mean, weighted by trust."""
        mean, shares = self._accepted.result()
        return replace(
            blend(self._site, self.own, self_weight if shares else 1.0, mean, shares), judgements=self._judgements
        )


def blend(site: Site, own: Weights, self_weight: float, others: Weights, shares: dict[str, float]) -> Outcome:
    """Mix the own model with a mean of others, in which they have these shares."""
    if self_weight == 1:
        return Outcome(own, {site.name: 1.0})
    mix = RunningMean(own)
    mix.add("own", own, self_weight)
    mix.add("others", others, 1 - self_weight)
    used = {site.name: self_weight} | {name: share * (1 - self_weight) for name, share in shares.items()}
    return Outcome(mix.result()[0], {name: used[name] for name in sorted(used) if used[name]})


def own_weights(site: Site) -> Weights:
    """The node's trained weights or, if training broke them, those that it began the round with."""
    return site.start if site.weights.fault() else site.weights


def length(vector: Tensor) -> float:
    """The Euclidean norm, which stays finite however large a finite model is."""
    squared = float(vector.dot(vector))
    return math.sqrt(squared) if math.isfinite(squared) else float(vector.double().nan_to_num(FAR, FAR, -FAR).norm())


def distance(one: Weights, other: Weights) -> float:
    note_step()
    pieces = zip(one.vector().split(FLOATS_AT_ONCE), other.vector().split(FLOATS_AT_ONCE), strict=True)
    return math.hypot(*(length(own - others) for own, others in pieces))
