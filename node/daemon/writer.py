"""Writes a daemon's checkpoints, model and uploads in a thread. However slow the disk, few of them wait in memory."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ...methods.common.tensors.weights import Weights
from ..learning.experiment import Experiment
from ..storage.checkpoints import Checkpoint, Checkpoints
from ..storage.model_files import load_model, save_model
from ..storage.pacing import ASSUMED_BYTES_PER_SECOND, CHECKPOINT_SHARE, checkpoint_interval
from ..storage.run_folder import NodeFolder
from ..storage.saved_models import omitted_tensors, stated_round
from .threads import JobThread

MODEL_SHARE = 0.01
"""The largest fraction of a daemon's time that may go into writing the model between checkpoints."""
MODEL_EVERY = 0.25
MAX_WAITING = 2
SMALL_FROZEN = 1 << 20
"""Up to this many bytes of frozen tensors are in every model file. More are only in the one at a stop or a finish."""

State = Callable[[], Mapping[str, Any]]
"""Makes a `state_dict`, which may lack frozen tensors. The writing thread calls it, if that model is written."""


class Writer:
    def __init__(self, folder: NodeFolder, experiment: Experiment, checkpoints: Checkpoints) -> None:
        self._folder, self._checkpoints, self._encoding = folder, checkpoints, experiment.task.encoding
        self._layout, self._rounds = experiment.first.layout, experiment.config.rounds
        self._omits_frozen = sum(tensor.nbytes for tensor in self._layout.frozen.values()) > SMALL_FROZEN
        self._thread = JobThread("checkpoints")
        self._changed = threading.Condition()
        self._routine: deque[Checkpoint] = deque(maxlen=MAX_WAITING)
        self._uploads = 0
        self._model: tuple[int, State] | None = None
        """The newest model and its round, until it is written."""
        writing_time = self._layout.size / ASSUMED_BYTES_PER_SECOND
        # The first round after a start replaces an old file at once. Where there is none, a large model can wait.
        self._model_due = 0.0 if folder.model.exists() else time.monotonic() + writing_time / CHECKPOINT_SHARE
        self._every = experiment.config.checkpoint.every
        self._pace(writing_time)

    def _pace(self, writing_time: float) -> None:
        self._checkpoint_due = time.monotonic() + checkpoint_interval(self._every, writing_time)

    def claim_checkpoint(self) -> bool:
        """Return whether a routine checkpoint is due. If so, the caller owes one to `save_routine`."""
        is_due = time.monotonic() >= self._checkpoint_due
        if is_due and self._every:
            self._checkpoint_due = float("inf")
        return is_due

    def _timed(self, checkpoint: Checkpoint) -> float:
        began = time.monotonic()
        self._write_model()  # first, so that no checkpoint is ever newer than the model file
        self._checkpoints.save(checkpoint)
        return time.monotonic() - began

    def save_routine(self, checkpoint: Checkpoint) -> None:
        """Queue the checkpoint. If the disk is behind, the oldest checkpoint that still waits is skipped."""

        def write() -> float:
            with self._changed:
                oldest = self._routine.popleft()
            return self._timed(oldest)

        with self._changed:
            if len(self._routine) < MAX_WAITING:
                self._thread.submit(write, self._pace)
            self._routine.append(checkpoint)

    def save_last(self, checkpoint: Checkpoint, then: Callable[[], object]) -> None:
        """Write the checkpoint, and leave a model file that is whole."""

        def write() -> None:
            self._timed(checkpoint)
            self._complete_model()

        self.submit(write, then)

    def submit(self, write: Callable[[], Any], then: Callable[[], object]) -> None:
        self._thread.submit(write, lambda _: then())

    def set_model(self, round: int, state: State, at_once: bool = False) -> None:
        """Name the newest model. It is written with the next checkpoint, or sooner by `save_model_if_due`."""
        with self._changed:
            self._model = round, state
        if at_once:
            self.submit(self._write_model, lambda: None)

    def restore_model(self, round: int, state: State, rounds: int) -> None:
        """Write a checkpoint's model, unless the model file is as new."""
        if round and not round <= (stated_round(self._folder.model) or 0) <= rounds:
            self.set_model(round, state, at_once=True)

    def save_model_if_due(self) -> None:
        def pace(writing_time: float) -> None:
            self._model_due = time.monotonic() + max(MODEL_EVERY, writing_time / MODEL_SHARE)

        if self._model and time.monotonic() >= self._model_due:
            self._model_due = float("inf")
            self._thread.submit(self._write_model, pace)

    def _write_model(self) -> float:
        began = time.monotonic()
        with self._changed:
            model, self._model = self._model, None
        if model:
            round, state = model
            self._save_model(round, state(), whole=round == self._rounds or not self._omits_frozen)
        return time.monotonic() - began

    def _save_model(self, round: int, state: Mapping[str, Any], whole: bool) -> None:
        about = {"encoding": self._encoding, "round": round}
        if not whole:
            about["omitted"] = {name: each for name, each in self._layout.frozen_digests.items() if name not in state}
        save_model(self._folder.model, {**self._layout.frozen, **state} if whole else state, about)

    def _complete_model(self) -> None:
        """Add the frozen tensors to the model file, which an earlier process may have written."""
        omitted = omitted_tensors(self._folder.model)
        if omitted and omitted.items() <= self._layout.frozen_digests.items():
            about, state = load_model(self._folder.model)
            self._save_model(about["round"], state, whole=True)

    def save_upload(self, round: int, sent: memoryview, start: Weights) -> None:
        def write() -> None:
            versions = {"sent": Weights(start.layout, sent), "start": start}
            state = {f"{kind}/{name}": t for kind, weights in versions.items() for name, t in weights.tensors.items()}
            self._folder.upload(round).parent.mkdir(exist_ok=True)
            save_model(self._folder.upload(round), state, {})

        self._count_uploads(1)
        self.submit(write, lambda: self._count_uploads(-1))

    def _count_uploads(self, change: int) -> None:
        with self._changed:
            self._uploads += change
            self._changed.notify_all()

    def wait_for_room(self) -> None:
        """Block until another upload may wait in memory. The audit needs every upload, so none can be skipped."""
        with self._changed:
            self._changed.wait_for(lambda: self._uploads < MAX_WAITING)
