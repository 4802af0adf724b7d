"""Graded trust: pool with the neighbours that know the node's own data, and keep what validation says to keep.

t_j    rises from 0 to 1 with j's merit on the node's own data (see examiner.py)
pool   = the mean of the own model and the neighbours', weighted by t_j n_j: FedAvg among the right peers
theta  = pool + k (own - pool), where k is small unless validation gives evidence for more (see mixtures.py)
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from ...errors import InputError
from ...settings import SettingError
from ...tasks.base import Json, Parts, Task
from ...tasks.plugins import find_class
from ..base import Method, Outcome, Site, Update
from ..common.evidential import vacuity
from ..common.filtering import own_weights
from ..mixing import RunningMean
from .cross_evaluation import Examiner, Grade, dirichlet
from .label_prior import LabelPrior, install_prior
from .mixtures import Mixtures

LARGEST_CLAIM = 4
"""A sample count cannot be verified, so a neighbour's counts for at most this many times the node's own."""
FIRST_PAUSE = 3


class Trust(Method):
    name = "trust"

    reject_below: float = Field(0.25, ge=0, lt=1)
    """The merit at which trust ends. Merit 1 is the own model's skill on the node's data, and 0 is guessing."""
    accept_above: float = Field(0.75, gt=0, le=1)
    """The merit from which trust is full."""
    radius: float = Field(3.0, gt=0)
    """How far away a neighbour's model may lie, in norms of the own model."""
    samples: int = Field(64, ge=2)
    """The most samples that a neighbour is judged on in a round."""
    caution: float = Field(3.0, ge=0)
    """The validation evidence, in nats, that it takes to keep the own model in place of the pool."""
    label_prior: bool = True
    """Keep the node's label frequencies in its own model, and out of the updates. Not under a leader."""
    patience: int = Field(2, ge=1)
    """The rejections in a row after which a neighbour's model is no longer fetched in every round."""
    longest_pause: int = Field(16, ge=0)
    """The most rounds between two probes of a rejected neighbour; 0 always fetches."""
    rule: str = "fedavg"
    """In leader mode, the method that trains, and combines the updates that pass."""
    rule_settings: dict[str, Any] = Field(default_factory=dict)
    """That method's settings, as in `trust.rule_settings.mu`."""

    @model_validator(mode="after")
    def _trust_rises(self) -> Self:
        if self.reject_below >= self.accept_above:
            raise ValueError("reject_below should be less than accept_above")
        return self

    def _rule(self) -> Method:
        try:
            kind = find_class(self.rule, Method)
        except InputError as error:
            raise SettingError("trust.rule", str(error)) from None
        if issubclass(kind, Trust) or "leader" not in kind.modes:
            raise SettingError("trust.rule", f"{self.rule} is not a leader's rule; use one such as fedavg or fedmedian")
        return kind.parse(self.rule_settings, "trust.rule_settings")

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._rule().defaults

    def check(self, site: Site) -> None:
        if site.mode == "leader":
            self._rule().check(site)
        elif self.rule != "fedavg" or self.rule_settings:
            raise SettingError("trust.rule", "is for leader mode; add --mode leader, or remove it and its settings")

    def unused_settings(self, site: Site) -> dict[str, str]:
        if site.mode == "leader":
            in_gossip = "caution", "label_prior", "patience", "longest_pause"
            of_rule = {f"rule_settings.{name}": why for name, why in self._rule().unused_settings(site).items()}
            return self._given(*in_gossip, unused_because="it is for gossip, and the mode is leader") | of_rule
        unused = {} if self.longest_pause else self._given("patience", unused_because="longest_pause is 0")
        if not site.task.classifies:
            unused |= self._given("label_prior", unused_because="the task has no classes")
        return unused

    def shares(self, tensor: str) -> bool:
        return self._rule().shares(tensor)

    def extras(self, model: nn.Module) -> dict[str, Tensor]:
        return self._rule().extras(model)

    def private(self, task: Task, model: nn.Module, parts: Parts) -> dict[str, nn.Module]:
        return self._rule().private(task, model, parts)

    def train(self, site: Site) -> dict[str, float]:
        if site.mode == "leader":
            return self._rule().train(site)
        if self.label_prior and site.task.classifies and "prior" not in site.memory:
            install_prior(site)
        return super().train(site)

    def send(self, site: Site, update: Update) -> Update:
        if site.mode == "leader":
            return self._rule().send(site, update)
        prior = LabelPrior.of(site)
        return replace(update, weights=prior.add_to(update.weights.clone(), -1)) if prior else update

    def judge(self, grade: Grade, record: float | None = None) -> Json:
        """A good record does not excuse a bad model, but a bad record takes a few rounds to live down."""
        merit = grade.merit if record is None else min(grade.merit, record)
        trust = min(1.0, max(0.0, (merit - self.reject_below) / (self.accept_above - self.reject_below))) ** 2
        if trust == 1:
            reason = "it does well on this node's data"
        elif grade.merit >= self.accept_above:
            reason = "it does well now, but did not before"
        else:
            reason = f"it shows {'some' if trust else 'too little'} skill on this node's data"
        return {"trust": trust, "reason": grade.objection or reason, "merit": merit, **grade.numbers}

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        return self._screen_for_rule(site, updates) if site.mode == "leader" else self._gossip(site, updates)

    def _gossip(self, site: Site, updates: Iterable[Update]) -> Outcome:
        own = own_weights(site)
        examiner = Examiner(site, own, self.samples, self.radius, site.memory.get("standard", 0.0))
        site.memory["standard"] = examiner.standard
        peers = site.memory.setdefault("peers", {})
        judgements: dict[str, Json] = {}
        trusted = RunningMean(own)
        own_weight = others_weight = 0.0
        for update in updates:
            weight = update.mixing * min(update.samples, LARGEST_CLAIM * len(site.data.train))
            if update.name == site.name:
                own_weight = weight
                continue
            grade = examiner.grade(update.weights)
            peer = peers.setdefault(update.name, {"record": grade.merit, "rejections": 0})
            peer["record"] = (peer["record"] + grade.merit) / 2
            judgement = judgements[update.name] = self.judge(grade, peer["record"])
            peer["rejections"] = 0 if judgement["trust"] else peer["rejections"] + 1
            peer["due"] = site.round + 1 + self._pause(peer["rejections"])
            trusted.add(update.name, update.weights, judgement["trust"] * weight)
            others_weight += judgement["trust"] * weight
            del update  # frees its buffer while the next one arrives
        for name, peer in peers.items():
            if name not in judgements and peer["due"] > site.round:
                reason = (
                    f"it was rejected {peer['rejections']} times in a row, and is next fetched in round {peer['due']}"
                )
                judgements[name] = {"trust": 0.0, "reason": reason}
        skip = frozenset(name for name, peer in peers.items() if peer["due"] > site.round + 1)

        others, shares = trusted.result()
        if not shares:
            judgements[site.name] = {"trust": 1.0, "reason": "no neighbour is trusted, so the node learns alone"}
            return Outcome(own, {site.name: 1.0}, judgements=judgements, skip=skip)
        if prior := LabelPrior.of(site):
            prior.add_to(others)
        mixtures = Mixtures(site, own, own_weight / (own_weight + others_weight), others, shares)
        keep = mixtures.choose(self.caution)
        reason = f"validation puts the node's model {keep:.0%} of the way from the pool to its own"
        judgements[site.name] = {"trust": 1.0, "reason": reason, "keep": keep}
        return replace(mixtures.at(keep), judgements=judgements, skip=skip)

    def _pause(self, rejections: int) -> int:
        doublings = rejections - self.patience
        return min(self.longest_pause, FIRST_PAUSE << min(doublings, 32)) if doublings >= 0 else 0

    def _screen_for_rule(self, site: Site, updates: Iterable[Update]) -> Outcome:
        """Judges each round afresh: the next leader has other data, and could not use this one's records."""
        standard = Examiner(site, site.start, self.samples, self.radius).standard
        examiner = Examiner(site, own_weights(site), self.samples, self.radius, standard)
        judgements: dict[str, Json] = {}

        def passing() -> Iterator[Update]:
            for update in updates:
                judgement = judgements[update.name] = self.judge(examiner.grade(update.weights))
                if judgement["trust"]:
                    yield replace(update, mixing=update.mixing * judgement["trust"])
                del update  # frees its buffer while the next one arrives

        outcome = self._rule().combine(site, passing())
        return replace(outcome, judgements=judgements | outcome.judgements)

    def adopt(self, site: Site, counted: bool) -> None:
        if site.mode == "leader":
            self._rule().adopt(site, counted)

    def explain(self, logits: Tensor) -> dict[str, Tensor]:
        probabilities = logits.float().softmax(1)
        entropy = torch.special.entr(probabilities).sum(1)
        return {"probabilities": probabilities, "epistemic": vacuity(dirichlet(logits)), "aleatoric": entropy}
