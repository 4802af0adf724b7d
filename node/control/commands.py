"""The operator's commands to a run: asking how it is, stopping it, and changing its topology."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ...errors import CoveyError, InputError
from ...protocol.messages import Query, RosterUpdate, Stop
from ...topology.graph import Graph, listed
from ...topology.load import is_shape, load_graph
from ...topology.roster import Era, Member, Roster
from ..daemon.addresses import address_of, endpoint
from ..daemon.answers import Answers, reports_in
from ..daemon.descriptors import check_change
from ..daemon.slow_stop import SlowStop
from ..daemon.transport import Contact, OperatorLink
from ..files import write_file
from ..storage.run_folder import RunFolder
from ..storage.signed_roster import SignedRoster
from .progress import announce

ANSWER_TIME = 3.0
ORDER_TIME = 10.0
"""Busy nodes get longer to take an order than to answer a question."""
STOP_TIME = 120.0

Change = tuple[Graph, str, tuple[Member, ...]]
"""A graph, its source and the members."""


@contextmanager
def link_to(run: RunFolder, members: Iterable[Member], patience: float = ANSWER_TIME) -> Iterator[OperatorLink]:
    contacts = {
        member.name: Contact(endpoint(run, member), member.key)
        if member.address is None or address_of(run, member)
        else None
        for member in members
    }
    with closing(OperatorLink(run.operator_key(), contacts, patience)) as link:
        yield link


def query(run: RunFolder, members: Iterable[Member]) -> Answers:
    """Ask these members how they are."""
    with link_to(run, members) as link:
        return link.ask(Query())


def await_exit(running: Callable[[], list[str]]) -> None:
    deadline, slow_stop = time.monotonic() + STOP_TIME, SlowStop(lambda text: announce([text]))
    while left := running():
        slow_stop.note(left)
        if time.monotonic() > deadline:
            raise CoveyError(f"{listed(left)} did not exit within {STOP_TIME:g} s; a checkpoint may be slow to write")
        time.sleep(0.05)


def stop(run: RunFolder) -> list[str]:
    """Returns the names of the nodes that were running, once each has exited."""
    roster = run.roster().roster
    # A local daemon that does not answer gets a signal instead.
    with link_to(run, roster.members, ANSWER_TIME if roster.is_local else ORDER_TIME) as link:
        link.ask(Query())  # connects first, so that all stop in the same instant and none goes on without another
        stopping = set(reports_in(link.ask(Stop())))
    nodes = [run.node(name) for name in roster.names]
    here = [node.name for node in nodes if (node.pid() if roster.is_local else node.runs_here())]
    for name in set(here) - stopping:
        run.node(name).ask_to_stop()
    await_exit(lambda: _still_running(run, roster, stopping | set(here)))
    return [name for name in roster.names if name in stopping or name in here]


def _still_running(run: RunFolder, roster: Roster, names: set[str]) -> list[str]:
    if (held := [name for name in names if run.node(name).pid()]) or roster.is_local:
        return held
    return list(reports_in(query(run, [member for member in roster.members if member.name in names])))


class _Voters:
    """Two majorities are sure to overlap only if their voters differ by one, so those change one at a time."""

    def __init__(self, run: RunFolder) -> None:
        config = run.config()
        self._chosen, self._are_used = config.leader.voters, config.mode == "leader"
        self._record = run.path / ".members-held"

    def _lagging(self, roster: Roster, answers: Answers) -> list[str]:
        """Those that may lack the last change of members, unless a majority is known to have it."""
        voters, since = roster.voters(self._chosen), str(roster.members_since)
        if not roster.members_since or (self._record.exists() and self._record.read_text() == since):
            return []
        held = {name for name, report in reports_in(answers).items() if report.state["roster"] >= roster.members_since}
        if 2 * len(held.intersection(voters)) <= len(voters):
            return [name for name in voters if name not in held]
        write_file(self._record, since)
        return []

    def note(self, roster: Roster, answers: Answers) -> None:
        if self._are_used:
            self._lagging(roster, answers)

    def check(self, old: Roster, new: Roster, answers: Answers) -> None:
        if not self._are_used or old.voters(self._chosen) == new.voters(self._chosen):
            return
        if old.is_local and not reports_in(answers):
            return  # they all read the operator's roster when they start
        if lagging := self._lagging(old, answers):
            raise InputError(
                "the voters change one at a time, and no majority of them is known to hold the last change; "
                f"start {listed(lagging)} and try again"
            )


def amend(run: RunFolder, change: Callable[[Roster], Change]) -> tuple[Roster, Answers]:
    """Sign and send a roster with that change.

    The graph holds from the first round that no node has begun. Nodes that are down get it from their peers.
    """
    operator, config, voters = run.operator_key(), run.config(), _Voters(run)
    with run.locked():
        old = run.roster().roster
        graph, source, members = change(old)
        announce(graph.notices)
        with link_to(run, old.members, ORDER_TIME) as link:
            answers = link.ask(Query())
            staying = {name: report for name, report in reports_in(answers).items() if name in graph.neighbours}
            if len(members) >= len(old.members):  # no member's word may keep a key from being revoked
                check_change(config, old.newest_graph, graph, {name: each.state for name, each in staying.items()})
            begun = [report.state["round"] + 1 for report in staying.values()]
            first_round = max(begun or [run.node(name).history().round for name in old.names]) + 1
            signed = SignedRoster.sign(old.amended(Era.of(graph, source, first_round), members), operator)
            voters.check(old, signed.roster, answers)
            write_file(run.roster_file, signed.content)
            answers = link.ask(RosterUpdate(), signed.content)
        voters.note(signed.roster, answers)
        return signed.roster, answers


def set_topology(run: RunFolder, spec: str) -> tuple[Roster, Answers]:
    seed = run.config().seed
    return amend(run, lambda roster: (load_graph(spec, roster.names, seed), spec, roster.members))


def take_up_saved_topology(run: RunFolder) -> list[str]:
    """Put the topology file in force if it was changed while nobody watched. Returns what to tell the user."""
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
    """Differs after each save."""
    with suppress(OSError):
        if path:
            found = path.stat()
            return found.st_ino, found.st_mtime_ns, found.st_size
    return None


class RosterCourier:
    """Sends a changed roster until each node has answered, as all may have been frozen or starting at the change."""

    LONGEST_PAUSE = 60.0

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._take_up()

    def _take_up(self) -> None:
        self._seen, self._signed = _stamp(self._run.roster_file), self._run.roster()
        roster = self._signed.roster
        self._untold = roster.members if roster.version else ()
        self._due, self._pause = time.monotonic(), 1.0

    def check(self) -> None:
        with suppress(CoveyError):  # the run goes on without the operator's files
            if _stamp(self._run.roster_file) != self._seen:
                self._take_up()
            if self._untold and time.monotonic() >= self._due:
                with link_to(self._run, self._untold) as link:
                    told = reports_in(link.ask(RosterUpdate(), self._signed.content))
                self._untold = tuple(member for member in self._untold if member.name not in told)
                self._due, self._pause = time.monotonic() + self._pause, min(2 * self._pause, self.LONGEST_PAUSE)


class TopologyWatch:
    """Puts the run's topology file in force whenever it is saved."""

    SETTLE = 0.5
    """Seconds for which the file must be left alone, so that one being written is not read."""

    def __init__(self, run: RunFolder, spec: str, say: Callable[[str], None]) -> None:
        self._run, self._say = run, say
        self._file = None if is_shape(spec) else Path(spec)
        self._in_force = self._seen = _stamp(self._file)
        self._seen_at = time.monotonic()

    def check(self) -> None:
        if (now := _stamp(self._file)) != self._seen:
            self._seen, self._seen_at = now, time.monotonic()
        elif now != self._in_force and time.monotonic() - self._seen_at >= self.SETTLE:
            self._in_force = now
            try:
                set_topology(self._run, str(self._file))
            except CoveyError as error:
                self._say(f"the old topology stays in force: {error}")
