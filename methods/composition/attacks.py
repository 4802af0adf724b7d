"""Faulty nodes for experiments. They know one another, and build on their honest neighbours' latest models."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...seeds import derive_seed
from ...settings import SettingError
from ...tasks.base import Batch, Samples
from ...tasks.common.batching.batches import targets_in, with_targets
from ...tasks.common.batching.steps import training_batches
from ..base import Outcome, Site, Update
from ..common.probe import Probe
from ..common.tensors.weights import Kind, Weights
from ..mixing import RunningMean
from .filtering import own_weights
from .strategy import Strategy

NOISE = 10.0
DEVIATION = -5.0
CONFIDENCE = 10.0
SPREADS = 1.5
LARGEST = 1e4  # finite in every floating dtype


@dataclass(frozen=True)
class Faulty(Strategy):
    """What a faulty node runs. It trains with the run's own parts, and as a leader it combines honestly."""

    spec: str

    def attacks(self, site: Site) -> bool:
        return True

    def distort(self, site: Site, weights: Weights) -> None:
        """Change a copy of the trained weights into those that are sent."""

    def study(self, site: Site, honest: list[Weights]) -> None:
        """Learn from the honest neighbours' updates."""

    def send(self, site: Site, update: Update) -> Update:
        update = super().send(site, update)
        if not self.attacks(site):
            return update
        weights = (site.start if update.weights.fault() else update.weights).clone()
        self.distort(site, weights)
        for block in weights.blocks(Kind.TRAINABLE):
            block.clamp_(-LARGEST, LARGEST)
        notes = {key: value if math.isfinite(value) else 1.0 for key, value in update.notes.items()}
        return replace(update, weights=weights, notes=notes)

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        if site.mode == "leader" or not self.attacks(site):
            return super().combine(site, updates)
        faulty = faulty_nodes(self.spec, site.members, site.seed)
        honest = {update.name: update.weights for update in updates if update.name not in faulty}
        self.study(site, list(honest.values()))
        mean = RunningMean(own_weights(site))
        for name, weights in honest.items():
            mean.add(name, weights, 1.0)
        return Outcome(*mean.result())


class Noise(Faulty):
    """Adds Gaussian noise to every parameter."""

    def distort(self, site: Site, weights: Weights) -> None:
        generator = site.generator("noise")
        for block in weights.blocks(Kind.TRAINABLE):
            block.add_(torch.randn(len(block), generator=generator), alpha=NOISE)


class Deviation(Faulty):
    """Sends a negative multiple of its parameters."""

    def distort(self, site: Site, weights: Weights) -> None:
        for block in weights.blocks(Kind.TRAINABLE):
            block.mul_(DEVIATION)


class NotANumber(Faulty):
    """Sends NaN, which the checks on arrival should stop."""

    def distort(self, site: Site, weights: Weights) -> None:
        for block in weights.blocks(Kind.TRAINABLE):
            block.fill_(math.nan)


class Overconfident(Faulty):
    """Sends a good model whose last layer has its outputs rotated and magnified: certain, and wrong."""

    def distort(self, site: Site, weights: Weights) -> None:
        for name, _ in reversed(list(site.model.named_parameters())):
            if (tensor := weights.tensors.get(name)) is not None and tensor.dim():
                tensor.copy_(tensor.roll(1, 0) * CONFIDENCE)
                if tensor.dim() > 1:
                    return


class LittleIsEnough(Faulty):
    """Sends the honest models' mean, moved by a few of their standard deviations (Baruch et al., 2019).

    These are last round's models, so faulty nodes with the same neighbours send the same. A node that has seen
    fewer than two takes its own model for the mean and its own step for the deviation.
    """

    def study(self, site: Site, honest: list[Weights]) -> None:
        site.memory["lie"] = []
        if len(honest) > 1:
            for blocks in zip(*(weights.blocks(Kind.TRAINABLE) for weights in honest), strict=True):
                values = torch.stack(blocks).float().clamp_(-LARGEST, LARGEST)
                mean = values.mean(0)
                site.memory["lie"].append(mean - SPREADS * values.sub_(mean).square_().mean(0).sqrt_())

    def distort(self, site: Site, weights: Weights) -> None:
        blocks = weights.blocks(Kind.TRAINABLE)
        own = zip(blocks, site.start.blocks(Kind.TRAINABLE), strict=True)
        lie = site.memory.get("lie") or [block - SPREADS * (block - start).abs() for block, start in own]
        for block, values in zip(blocks, lie, strict=True):
            block.copy_(values)


class Flip(Faulty):
    """Trains with class c as C - 1 - c or, in a task without classes, with each batch's targets in reverse order."""

    def train(self, site: Site) -> dict[str, float]:
        if not self.attacks(site):
            return super().train(site)
        last_class = None
        if site.task.classifies:
            with torch.no_grad():
                pair = next(Probe.draw(site, site.data.train, 2).class_logits(site.weights))
            last_class = pair[0].shape[1] - 1 if pair else None

        def flip(targets: Tensor) -> Tensor:
            # A negative class is one that the loss ignores.
            return targets.flip(0) if last_class is None else targets.where(targets < 0, last_class - targets)

        def batches(samples: Samples, size: int, generator: torch.Generator) -> Iterable[Batch]:
            for batch in training_batches(site.task, samples, size, generator):
                if targets_in(batch) is None:
                    raise SettingError("attack", "flipping needs batches of (inputs, targets), or with a key `labels`")
                flipped.append(size)
                yield with_targets(batch, flip)

        flipped: list[int] = []
        task = copy.copy(site.task)
        task.batches = batches  # type: ignore[method-assign]
        notes = super().train(replace(site, task=task))
        # Or the method would seem to withstand an attack that never took place.
        if not flipped and notes.get("steps", site.epochs):
            raise SettingError("attack", "this training draws its own batches, whose labels cannot be flipped")
        return notes


class Turncoat(Flip):
    """Is honest for the first half of the rounds, and then flips its labels."""

    def attacks(self, site: Site) -> bool:
        return site.round > site.rounds // 2


class Absent(Faulty):
    """Contributes nothing, which gives the run to compare an attack with: the same split, less these nodes."""

    def train(self, site: Site) -> dict[str, float]:
        return {}

    def send(self, site: Site, update: Update) -> Update:
        return replace(update, samples=0)

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        if site.mode == "leader":
            return super().combine(site, updates)
        return Outcome(site.start, {}, skip=frozenset(site.members) - {site.name})


KINDS: dict[str, type[Faulty]] = {
    "noise": Noise,
    "deviation": Deviation,
    "flip": Flip,
    "nan": NotANumber,
    "overconfident": Overconfident,
    "alie": LittleIsEnough,
    "turncoat": Turncoat,
    "absent": Absent,
}


def _parse(spec: str) -> tuple[type[Faulty], float]:
    kind, _, share = (part.strip() for part in spec.lower().partition(":"))
    if kind not in KINDS:
        raise SettingError("attack", f"unknown kind {kind!r:.40}; use one of {', '.join(KINDS)}, as in noise:0.3")
    try:
        fraction = float(share)
    except ValueError:
        fraction = math.nan
    if not 0 <= fraction < 1:
        raise SettingError("attack", f"{spec!r:.60} needs a fraction from 0 to below 1, as in {kind}:0.3")
    return KINDS[kind], fraction


def faulty_nodes(spec: str | None, names: Sequence[str], seed: int) -> frozenset[str]:
    """A seeded choice that is the same for every kind, and only grows with the fraction."""
    if spec is None:
        return frozenset()
    fraction = _parse(spec)[1]
    count = math.floor(fraction * len(names) + 0.5)
    if fraction and not 0 < count < len(names):
        which = "all" if count else "none"
        raise SettingError("attack", f"{spec} makes {which} of {len(names)} nodes faulty; change the fraction")
    return frozenset(sorted(names, key=lambda name: derive_seed(seed, name, "faulty"))[:count])


def corrupt(strategy: Strategy, spec: str) -> Strategy:
    """Return what a faulty node runs in place of the run's strategy."""
    return _parse(spec)[0](**vars(strategy), spec=spec)
