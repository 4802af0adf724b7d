"""Keeps the daemons' roster current while a command watches the run: the topology file may be edited at any time."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...errors import CoveyError
from ...protocol.messages import RosterUpdate
from ...topology.load import is_shape, load_graph
from ...topology.roster import Era
from ..daemon.answers import reports_in
from ..storage.run_folder import RunFolder
from .commands import link_to, set_topology


def apply_saved_topology(run: RunFolder) -> list[str]:
    """Apply the topology file if it was changed since the roster was. Returns notices for the user."""
    config, roster = run.config(), run.roster().roster
    file = Path(config.topology)
    if is_shape(config.topology) or not file.is_file() or file.stat().st_mtime_ns <= run.roster_file.stat().st_mtime_ns:
        return []
    try:
        last = roster.eras[-1]
        if Era.of(load_graph(config.topology, roster.names, config.seed), last.source, last.first_round) != last:
            set_topology(run, config.topology)
    except CoveyError as error:
        return [f"the old topology stays in force: {error}"]
    return []


def _stamp(path: Path | None) -> tuple[int, int, int] | None:
    """Return a value that changes each time the file is saved."""
    with suppress(OSError):
        if path:
            stat = path.stat()
            return stat.st_ino, stat.st_mtime_ns, stat.st_size
    return None


class _Resender:
    """Sends a changed roster until each node has answered, as all may have been frozen or starting at the change."""

    LONGEST_PAUSE = 60.0

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._reload()

    def _reload(self) -> None:
        self._seen, self._signed = _stamp(self._run.roster_file), self._run.roster()
        roster = self._signed.roster
        self._pending = roster.members if roster.version else ()
        self._due, self._pause = time.monotonic(), 1.0

    def check(self) -> None:
        with suppress(CoveyError):  # the run goes on without the operator's files
            if _stamp(self._run.roster_file) != self._seen:
                self._reload()
            if self._pending and time.monotonic() >= self._due:
                with link_to(self._run, self._pending) as link:
                    answered = reports_in(link.ask(RosterUpdate(), self._signed.content))
                self._pending = tuple(member for member in self._pending if member.name not in answered)
                self._due, self._pause = time.monotonic() + self._pause, min(2 * self._pause, self.LONGEST_PAUSE)


class _TopologyFile:
    """Applies the run's topology file whenever it is saved."""

    SETTLE = 0.5
    """Seconds for which the file must be left alone, so that one being written is not read."""

    def __init__(self, run: RunFolder, spec: str, say: Callable[[str], None]) -> None:
        self._run, self._say = run, say
        self._file = None if is_shape(spec) else Path(spec)
        self._applied = self._seen = _stamp(self._file)
        self._seen_at = time.monotonic()

    def check(self) -> None:
        if (now := _stamp(self._file)) != self._seen:
            self._seen, self._seen_at = now, time.monotonic()
        elif now != self._applied and time.monotonic() - self._seen_at >= self.SETTLE:
            self._applied = now
            try:
                set_topology(self._run, str(self._file))
            except CoveyError as error:
                self._say(f"the old topology stays in force: {error}")


class RosterWatch:
    """Applies the topology file whenever it is saved, and resends a changed roster to the nodes that lack it."""

    def __init__(self, run: RunFolder, topology: str, say: Callable[[str], None]) -> None:
        self._file, self._resender = _TopologyFile(run, topology, say), _Resender(run)

    def check(self) -> None:
        """Do whatever is due. Call this every few tenths of a second."""
        self._file.check()
        self._resender.check()
