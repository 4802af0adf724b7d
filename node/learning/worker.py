"""Does the protocol's jobs with the learner, and translates between blobs and the methods' updates and outcomes.

All but `hand` runs in the worker thread.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from queue import SimpleQueue
from typing import Any

from nacl.exceptions import CryptoError
from torch import Tensor

from ...activity import note_step
from ...methods.base import Outcome, Update
from ...methods.common.weights import Weights
from ...protocol.effects import Adopt, Close, Combine, Feed, Payload, Train
from ..storage.events import Event
from ..storage.keys import SecretKey, seal
from .learner import Learner, Result, Snapshot, fault_in
from .metadata import Alone, OutcomeMetadata, UpdateMetadata, as_json, check_judgements, read_metadata, write_metadata


@dataclass(frozen=True)
class Adopted:
    snapshot: Snapshot
    event: Event
    final: dict[str, Tensor] | None


@dataclass
class _RoundRecord:
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("train", "combine", "score"), 0.0))
    training: dict[str, float] = field(default_factory=dict)
    used: dict[str, float] = field(default_factory=dict)
    judgements: dict[str, Any] = field(default_factory=dict)
    combined: memoryview | None = None
    alone: Alone | None = None


@dataclass
class _Arrivals:
    """The updates that reached one round's `combine`."""

    names: set[str] = field(default_factory=set)
    usable: dict[str, int] = field(default_factory=dict)
    """The id of each update that passed the checks."""


class _Abandoned(BaseException):
    """Unwinds a method's `combine`, past any `except Exception` of its own."""


class Worker:
    def __init__(
        self,
        learner: Learner,
        key: SecretKey,
        consumed: Callable[[], object],
        dropped: Callable[[str, int, str], object],
    ) -> None:
        self.learner, self._key, self._consumed, self._dropped = learner, key, consumed, dropped
        self._site, self._compressor = learner.site, learner.compressor
        self._quorum = learner.config.leader.quorum if learner.site.mode == "leader" else 0
        self._layout = learner.site.start.layout
        self._feeds: SimpleQueue[Feed | Close] = SimpleQueue()
        self._record = _RoundRecord()

    @contextmanager
    def _timing(self, step: str, sign: int = 1) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._record.seconds[step] += sign * (time.perf_counter() - began)

    def train(self, job: Train) -> tuple[Payload, Snapshot]:
        with self._timing("train"):
            update = self.learner.train(job.round)
            weights, packed = update.weights, None
            if self._compressor and job.base is not None:
                weights, packed = self.learner.pack(update, Weights(self._layout, job.base))
        self._record.training = update.notes
        notes = write_metadata(UpdateMetadata(update.samples, update.notes))
        return Payload(weights.buffer, notes, packed), self.learner.snapshot()

    def hand(self, item: Feed | Close) -> None:
        self._feeds.put(item)

    def _checked(self, feed: Feed, round: int, arrivals: _Arrivals) -> Update | None:
        if feed.blob is None:
            return Update(feed.name, self._site.weights, 0, {}, feed.mixing)
        arrivals.names.add(feed.name)
        if (notes := read_metadata(feed.blob.metadata, UpdateMetadata)) is None:
            self._dropped(feed.name, round, "its metadata is malformed")
            return None
        weights = self._site.weights if feed.blob.data is self._site.weights.buffer else None
        weights = weights or Weights(self._layout, feed.blob.data)
        update = Update(feed.name, weights, notes.samples, notes.notes, feed.mixing)
        if fault := fault_in(update):
            self._dropped(feed.name, round, fault)
            return None
        arrivals.usable[feed.name] = feed.blob.offer.id
        return update

    def _updates(self, round: int, arrivals: _Arrivals) -> Iterator[Update]:
        while True:
            with self._timing("combine", -1):
                item = self._feeds.get()
            if isinstance(item, Close):
                if item.wanted:
                    return
                raise _Abandoned
            if update := self._checked(item, round, arrivals):
                yield update
            note_step()
            holds_room = item.holds_room
            del item, update
            if holds_room:
                self._consumed()

    def combine(self, job: Combine, keys: Mapping[str, str]) -> Payload | None:
        """`keys` has the public key of each node that will adopt the result."""
        arrivals = _Arrivals()
        updates, ids = self._updates(job.round, arrivals), arrivals.usable
        try:
            with self._timing("combine"):
                outcome = self.learner.combine(job.round, chain(updates))  # which it cannot close
                for _ in updates:  # whatever the method left unread
                    pass
        except _Abandoned:
            return None
        check_judgements(outcome.judgements)
        fault = outcome.weights.fault()
        if failed := bool(fault) or len(ids) < self._quorum:
            why = f"in the combined model, {fault}" if fault else f"only {len(ids)} updates passed, short of the quorum"
            self._dropped(self._site.name, job.round, why)
            outcome = Outcome(self._site.start, {}, self._site.carried, judgements=outcome.judgements)
        record, weights, packed = self._record, outcome.weights, None
        if self._compressor and job.base is not None:
            with self._timing("combine"):
                weights, packed = self._compressor.pack(weights, Weights(self._layout, job.base))
        record.used = {name: float(share) for name, share in outcome.used.items() if share > 0}
        record.judgements, record.combined = outcome.judgements, weights.buffer
        counted = {name: ids[name] for name in record.used if name in ids and name in keys}
        feedback = {
            name: seal(as_json(entry, f"feedback for node {name}").encode(), keys[name])
            for name, entry in outcome.feedback.items()
            if name in keys
        }
        earlier = read_metadata(job.previous, OutcomeMetadata) or OutcomeMetadata()
        skipped = bool(earlier.skip) and self._site.mode != "leader"
        alone: dict[str, Alone | None] = {
            name: "unheard" if failed else self._alone(name, arrivals, skipped) for name in keys
        }
        notes = OutcomeMetadata(
            as_json(outcome.carried, "carried"),
            earlier.counted | counted,
            earlier.feedback | feedback,
            {name: why for name, why in alone.items() if why},
            sorted(set(outcome.skip) - {self._site.name}),
        )
        return Payload(weights.buffer, write_metadata(notes), packed, frozenset(outcome.skip))

    def _alone(self, name: str, arrivals: _Arrivals, skipped: bool) -> Alone | None:
        """Why no other node's model counted for this node. `skipped` says that some were not fetched on purpose."""
        site = self._site
        if not self._layout.size or len(site.members) == 1:
            return "declined"  # the run was set up to share nothing
        if any(other != name for other in self._record.used):
            return None
        samples_one = site.mode == "leader" and self.learner.config.leader.sample_size(len(site.members)) == 1
        only_one_sampled = samples_one and arrivals.names == {name}
        return (
            "declined" if skipped or only_one_sampled or any(other != name for other in arrivals.usable) else "unheard"
        )

    def _result(self, job: Adopt) -> Result:
        name, weights, fault = self._site.name, Weights(self._layout, job.outcome.data), None
        if job.outcome.data is not self._record.combined:
            self._record.used, self._record.judgements, fault = {}, {}, weights.fault()
        if not fault and (notes := read_metadata(job.outcome.metadata, OutcomeMetadata)):
            with suppress(ValueError, TypeError, RecursionError, CryptoError):
                sealed, self._record.alone = notes.feedback.get(name), notes.alone.get(name)
                return Result(
                    weights,
                    counted=job.update is not None and notes.counted.get(name) == job.update,
                    carried=dict(json.loads(notes.carried)),
                    feedback=dict(json.loads(self._key.unseal(sealed))) if sealed else None,
                )
        self._dropped(job.leader or name, job.outcome.offer.round, fault or "its metadata is malformed")
        self._record.alone = "unheard"
        return Result(self._site.start, False, self._site.carried)

    def adopt(self, job: Adopt) -> Adopted:
        round = job.outcome.offer.round
        with self._timing("score"):
            metrics = self.learner.adopt(round, self._result(job))
        record, self._record = self._record, _RoundRecord()
        event = {"round": round, "time": time.time(), "leader": job.leader, "used": record.used, "metrics": metrics}
        event |= {"training": record.training, "judgements": record.judgements, "seconds": record.seconds}
        event["alone"] = record.alone
        final = self.learner.state_dict() if round == self._site.rounds else None
        return Adopted(self.learner.snapshot(), event, final)
