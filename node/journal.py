"""What a daemon writes as it goes: its events, and its checkpoints in a thread of their own."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..methods.weights import Weights
from ..protocol.effects import Store
from .checkpoints import Checkpoint, Checkpoints, save_model
from .events import Event, EventLog
from .experiment import Experiment
from .run_folder import NodeFolder
from .threads import JobThread

WRITING_SHARE = 0.05
"""Of a daemon's time, the most that routine checkpoints may take."""
ASSUMED_BYTES_PER_SECOND = 200e6
MAX_REFUSALS_A_MINUTE = 60


class Journal:
    def __init__(self, folder: NodeFolder, experiment: Experiment, events: EventLog) -> None:
        self._folder, self._experiment, self.log = folder, experiment, events.write
        self.checkpoints = Checkpoints(folder, experiment.first.layout, experiment.config.device)
        self._writer = JobThread("checkpoints")
        self._every = experiment.config.checkpoint.every
        self._pace(experiment.first.layout.size / ASSUMED_BYTES_PER_SECOND)
        self._unwritten: deque[tuple[Event, Checkpoint | None]] = deque()
        self._sent_by_round: Counter[int] = Counter()
        self.bytes_sent = 0
        self._refusals: set[tuple[str, str]] = set()
        self._refusals_since = time.monotonic()

    def _pace(self, writing_time: float) -> None:
        self._checkpoint_due = time.monotonic() + (self._every and max(self._every, writing_time / WRITING_SHARE))

    def refuse(self, sender: str, reason: str) -> None:
        """Logs each refusal once a minute, so that a flood cannot fill the disk."""
        if time.monotonic() - self._refusals_since > 60:
            self._refusals, self._refusals_since = set(), time.monotonic()
        if (sender, reason) not in self._refusals and len(self._refusals) < MAX_REFUSALS_A_MINUTE:
            self._refusals.add((sender, reason))
            self.log("refused", peer=sender, reason=reason)

    def damaged(self, path: Path, reason: str) -> None:
        self.log("damaged", file=str(path), reason=reason)

    def count(self, round: int, sent: int) -> None:
        self._sent_by_round[round] += sent
        self.bytes_sent += sent

    def take_bytes(self, last_round: float) -> int:
        return sum(self._sent_by_round.pop(round) for round in list(self._sent_by_round) if round <= last_round)

    def end_round(self, event: Event, checkpoint: Checkpoint) -> None:
        """The event is held back until the peers have fetched that round's model, so that its bytes are all in."""
        is_due = time.monotonic() >= self._checkpoint_due and event["round"] < self._experiment.config.rounds
        if is_due and self._every:
            self._checkpoint_due = float("inf")
        # Updates kept for peers matter only to an exact resume, which follows a stop and not a crash.
        routine = Checkpoint(checkpoint.learner, replace(checkpoint.protocol, updates=()))
        self._unwritten.append((event, routine if is_due else None))

    def flush(self, owes: Callable[[int], bool]) -> None:
        while self._unwritten and not owes(self._unwritten[0][0]["round"]):
            event, checkpoint = self._unwritten.popleft()
            self.log("round", **event, bytes_sent=self.take_bytes(event["round"]))
            if checkpoint:
                self._write(checkpoint, self._pace)

    def _write(self, checkpoint: Checkpoint, then: Callable[[float], object]) -> None:
        def write() -> float:
            began = time.monotonic()
            self.checkpoints.save(checkpoint)
            return time.monotonic() - began

        self._writer.submit(write, then)

    def save(self, checkpoint: Checkpoint, then: Callable[[], object]) -> None:
        self.flush(lambda round: False)  # no checkpoint is ever ahead of the log, or behind an earlier one
        self._write(checkpoint, lambda _: then())

    def store(self, job: Store, then: Callable[[], object]) -> None:
        self.flush(lambda round: False)  # so that every later checkpoint holds this outcome or a newer one
        self._writer.submit(lambda: self.checkpoints.save_outcome(job.outcome, job.term), lambda _: then())

    def save_upload(self, round: int, sent: memoryview, start: Weights) -> None:
        def write() -> None:
            versions = {"sent": Weights(start.layout, sent), "start": start}
            state = {f"{kind}/{name}": t for kind, weights in versions.items() for name, t in weights.tensors.items()}
            self._folder.upload(round).parent.mkdir(exist_ok=True)
            save_model(self._folder.upload(round), state, {})

        self._writer.submit(write, lambda _: None)

    def save_model(self, state: dict[str, Tensor]) -> None:
        about: dict[str, Any] = {"encoding": self._experiment.task.encoding}
        self._writer.submit(lambda: save_model(self._folder.model, state, about), lambda _: None)
