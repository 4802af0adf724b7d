"""The operator's commands to a run: asking how it is, stopping it, and changing its topology."""

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..errors import CoveyError
from ..protocol.messages import Decree, Query, Report, Stop
from ..topology.graph import Graph, listed
from ..topology.load import is_shape, load_graph
from ..topology.roster import Era, Member, Roster
from .addresses import endpoint
from .files import write_file
from .run_folder import RunFolder
from .signed_roster import SignedRoster
from .transport import Contact, OperatorLink, Silence

ANSWER_TIME = 3.0
STOP_TIME = 120.0

Answers = dict[str, Report | Silence]


@contextmanager
def link_to(run: RunFolder, members: Iterable[Member]) -> Iterator[OperatorLink]:
    contacts = {member.name: Contact(endpoint(run, member), member.key) for member in members}
    with closing(OperatorLink(run.operator_key(), contacts, ANSWER_TIME)) as link:
        yield link


def reports_in(answers: Answers) -> dict[str, Report]:
    return {name: answer for name, answer in answers.items() if isinstance(answer, Report)}


def stop(run: RunFolder) -> list[str]:
    """Returns the names of the nodes that were running, once each has written its checkpoint and exited."""
    roster = run.roster().roster
    with link_to(run, roster.members) as link:
        link.ask(Query())  # connects first, so that all stop in the same instant and none goes on without another
        stopping = set(reports_in(link.ask(Stop())))
    here = [name for name in roster.names if roster.is_local and run.node(name).pid()]
    for name in set(here) - stopping:  # frozen, or not listening yet
        for number in (signal.SIGTERM, signal.SIGCONT):
            with suppress(ProcessLookupError):
                if pid := run.node(name).pid():
                    os.kill(pid, number)
    deadline = time.monotonic() + STOP_TIME
    while left := _still_running(run, roster, stopping | set(here)):
        if time.monotonic() > deadline:
            raise CoveyError(f"{listed(left)} did not exit within {STOP_TIME:g} s; a checkpoint may be slow to write")
        time.sleep(0.05)
    return [name for name in roster.names if name in stopping or name in here]


def _still_running(run: RunFolder, roster: Roster, names: set[str]) -> list[str]:
    if roster.is_local:
        return [name for name in names if run.node(name).pid()]
    with link_to(run, [member for member in roster.members if member.name in names]) as link:
        return list(reports_in(link.ask(Query())))


def amend(run: RunFolder, change: Callable[[Roster], tuple[Graph, str, tuple[Member, ...]]]) -> tuple[Roster, Answers]:
    """Sign and send a roster with the graph, its source and the members that `change` gives.

    The graph holds from the first round that no node has begun. Nodes that are down get it from their peers.
    """
    operator = run.operator_key()
    with run.amending():
        old = run.roster().roster
        graph, source, members = change(old)
        with link_to(run, old.members) as link:
            begun = [report.state["round"] + 1 for report in reports_in(link.ask(Query())).values()]
            first_round = max(begun or [run.node(name).history().round for name in old.names]) + 1
            signed = SignedRoster.sign(old.amended(Era.of(graph, source, first_round), members), operator)
            write_file(run.roster_file, signed.content)
            return signed.roster, link.ask(Decree(), signed.content)


def set_topology(run: RunFolder, spec: str) -> tuple[Roster, Answers]:
    seed = run.config().seed
    return amend(run, lambda roster: (load_graph(spec, roster.names, seed), spec, roster.members))


class TopologyWatch:
    """Puts the run's topology file in force whenever it is saved."""

    SETTLE = 0.5
    """Seconds for which the file must be left alone, so that one being written is not read."""

    def __init__(self, run: RunFolder, spec: str, say: Callable[[str], None]) -> None:
        self._run, self._say = run, say
        self._file = None if is_shape(spec) else Path(spec)
        self._in_force = self._seen = self._look()
        self._seen_at = time.monotonic()

    def _look(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            if self._file:
                found = self._file.stat()
                return found.st_ino, found.st_mtime_ns, found.st_size
        return None

    def check(self) -> None:
        if (now := self._look()) != self._seen:
            self._seen, self._seen_at = now, time.monotonic()
        elif now != self._in_force and time.monotonic() - self._seen_at >= self.SETTLE:
            self._in_force = now
            try:
                set_topology(self._run, str(self._file))
            except CoveyError as error:
                self._say(f"the old topology stays in force: {error}")
