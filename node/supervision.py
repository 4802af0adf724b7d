"""Ends a daemon whose trainer is stuck while it holds Python's interpreter lock.

No Python code runs in such a process, so another process watches its heartbeat: the launcher, or else a small child.
A signal makes `faulthandler` write the daemon's stacks, which needs no lock. A frozen daemon does not answer that
signal, and is left to thaw.
"""

import faulthandler
import mmap
import os
import re
import select
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import FrameSummary

from .events import EventLog
from .stacks import describe_stack

PROBE = signal.SIGUSR2
PROBE_SECONDS = 5.0
"""From the answer to the kill: time for a daemon that has just thawed to beat again."""
CHECK_EVERY = 0.5
_LIMIT = struct.Struct("d")
_BEAT = struct.Struct("dd")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def _trainers_stack(dump: str) -> list[FrameSummary]:
    """Of the thread that runs the worker or, if none does, of the main thread, which comes last."""
    threads = [frames for block in dump.split("\n\n") if (frames := _FRAME.findall(block))]
    working = (frames for frames in threads if any(file.endswith("/node/worker.py") for file, _, _ in frames))
    return [FrameSummary(file, int(line), name) for file, line, name in reversed(next(working, threads[-1]))]


class Supervision:
    """Shared by a daemon and the process that forks it. The one calls `beat` while `attached`, the other `check`."""

    def __init__(self, events: Path) -> None:
        self._events, self._dump = events, events.with_name(".stacks.partial")
        self._shared = mmap.mmap(-1, _BEAT.size)
        self._last_beat, self._checked_at, self._silence = 0.0, time.monotonic(), 0.0
        self._is_probed, self._old_size, self._answered_for = False, 0, 0.0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with self._dump.open("wb") as file:
            faulthandler.register(PROBE, file)
            try:
                yield
            finally:
                self._dump.unlink(missing_ok=True)

    def beat(self, limit: float) -> None:
        """`limit` is for how many seconds the next beat may fail to come."""
        _BEAT.pack_into(self._shared, 0, time.monotonic(), limit)

    def check(self, pid: int, cap: float = float("inf")) -> None:
        """Kill the daemon, and log why, once it has missed its beats for its limit or `cap`."""
        now, (beat, limit) = time.monotonic(), _BEAT.unpack_from(self._shared)
        elapsed, self._checked_at = min(now - self._checked_at, 2 * CHECK_EVERY), now  # this process may be frozen too
        if beat != self._last_beat or not beat:
            self._last_beat, self._silence, self._is_probed, self._answered_for = beat, 0.0, False, 0.0
            return
        self._silence += elapsed
        if self._silence <= min(limit, cap):
            return
        with suppress(FileNotFoundError):  # the daemon is on its way out
            size = self._dump.stat().st_size
            if not self._is_probed:
                self._is_probed, self._old_size = True, size
                os.kill(pid, PROBE)
            elif size > self._old_size:
                self._answered_for += elapsed
                if self._answered_for > PROBE_SECONDS:
                    self._end(pid, self._dump.read_text()[self._old_size :])

    def _end(self, pid: int, dump: str) -> None:
        line, stack = describe_stack(_trainers_stack(dump))
        reason = f"its trainer is stuck at {line}, and has kept its daemon silent for {self._silence:.0f} s"
        try:
            log = EventLog(self._events)
            log.write("stuck", seconds=self._silence, at=line, stack=stack)
            log.write("exit", state="failed", reason=reason)
        finally:
            os.kill(pid, signal.SIGKILL)
            self._dump.unlink()


class OwnSupervision(Supervision):
    """For a daemon with no launcher: it starts this module as a process, and sends it the beats through a pipe."""

    def __init__(self, events: Path) -> None:
        super().__init__(events)
        beats, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        command = [sys.executable, "-P", "-m", __name__, str(events), str(os.getpid())]
        self._process = subprocess.Popen(command, stdin=beats, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        os.close(beats)

    def beat(self, limit: float) -> None:
        with suppress(BlockingIOError, BrokenPipeError):  # a supervisor that is frozen or killed must not stop the node
            os.write(self._pipe, _LIMIT.pack(limit))


def _supervise_parent(events: Path, daemon: int) -> None:
    supervision = Supervision(events)
    while os.getppid() == daemon:
        if select.select([0], [], [], CHECK_EVERY)[0]:
            if not (beats := os.read(0, 1024 * _LIMIT.size)):
                return
            supervision.beat(*_LIMIT.unpack(beats[-_LIMIT.size :]))
        supervision.check(daemon)


if __name__ == "__main__":
    _supervise_parent(Path(sys.argv[1]), int(sys.argv[2]))
