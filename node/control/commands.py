"""The operator's commands to a run: asking how it is, stopping it, and changing its topology."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

from ...errors import CoveyError, InputError
from ...protocol.messages import Query, RosterUpdate, Stop
from ...topology.graph import Graph, listed
from ...topology.load import load_graph
from ...topology.roster import Era, Member, Roster
from ..daemon.addresses import address_of, endpoint
from ..daemon.answers import Answers, reports_in
from ..daemon.descriptors import check_change
from ..daemon.slow_stop import SlowStop
from ..daemon.transport import Contact, OperatorLink
from ..files import write_file
from ..storage.events import NodeState
from ..storage.run_folder import NodeFolder, RunFolder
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
    """Open the operator's connections to these members, each of which gets `patience` seconds to answer."""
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
    """Wait until `running` names no node. Raises `CoveyError` after `STOP_TIME`."""
    deadline, slow_stop = time.monotonic() + STOP_TIME, SlowStop(lambda text: announce([text]))
    while left := running():
        slow_stop.note(left)
        if time.monotonic() > deadline:
            raise CoveyError(f"{listed(left)} did not exit within {STOP_TIME:g} s; a checkpoint may be slow to write")
        time.sleep(0.05)


def stop(run: RunFolder, on_one_machine: bool) -> list[str]:
    """Stop the nodes that answer or run on this machine, wait until they have exited, and return their names."""
    roster = run.roster().roster
    # A local daemon that does not answer gets a signal instead.
    with link_to(run, roster.members, ANSWER_TIME if on_one_machine else ORDER_TIME) as link:
        link.ask(Query())  # connects first, so that all stop in the same instant and none goes on without another
        stopping = set(reports_in(link.ask(Stop())))
    nodes = [run.node(name) for name in roster.names]
    here = [node.name for node in nodes if (node.pid() if on_one_machine else node.runs_here())]
    for name in set(here) - stopping:
        run.node(name).ask_to_stop()
    await_exit(lambda: _still_running(run, roster, stopping | set(here), on_one_machine))
    return [name for name in roster.names if name in stopping or name in here]


def _still_running(run: RunFolder, roster: Roster, names: set[str], on_one_machine: bool) -> list[str]:
    if (held := [name for name in names if run.node(name).pid()]) or on_one_machine:
        return held
    return list(reports_in(query(run, [member for member in roster.members if member.name in names])))


def stop_failure(node: NodeFolder, pid: int | None) -> str | None:
    """Return why an exited daemon did not stop cleanly, if it did not. One that had not begun its log lost nothing."""
    history = node.history()
    if not history.start or pid not in (None, history.start["pid"]):
        return None
    if history.exit is None:
        return "it ended without a last checkpoint"
    return str(history.exit["reason"]).rpartition("\n")[2] if history.exit["state"] == NodeState.FAILED else None


class _Voters:
    """Two majorities are sure to overlap only if their voters differ by one, so those change one at a time."""

    def __init__(self, run: RunFolder, on_one_machine: bool) -> None:
        config, self._on_one_machine = run.config(), on_one_machine
        self._chosen, self._are_used = config.leader.voters, config.mode == "leader"
        self._record = run.path / ".members-held"

    def _lagging(self, roster: Roster, answers: Answers) -> list[str]:
        """Return the voters that may lack the last change of members, unless a majority is known to have it."""
        voters, since = roster.voters(self._chosen), str(roster.members_since)
        if not roster.members_since or (self._record.exists() and self._record.read_text() == since):
            return []
        held = {name for name, report in reports_in(answers).items() if report.state["roster"] >= roster.members_since}
        if 2 * len(held.intersection(voters)) <= len(voters):
            return [name for name in voters if name not in held]
        write_file(self._record, since)
        return []

    def note(self, roster: Roster, answers: Answers) -> None:
        """Record whether a majority of the voters has acknowledged this roster."""
        if self._are_used:
            self._lagging(roster, answers)

    def check(self, old: Roster, new: Roster, answers: Answers) -> None:
        """Raise `InputError` if the voters would change before a majority has the last change."""
        if not self._are_used or old.voters(self._chosen) == new.voters(self._chosen):
            return
        if self._on_one_machine and not reports_in(answers):
            return  # they all read the operator's roster when they start
        if lagging := self._lagging(old, answers):
            raise InputError(
                "the voters change one at a time, and no majority of them is known to hold the last change; "
                f"start {listed(lagging)} and try again"
            )


def amend(run: RunFolder, change: Callable[[Roster], Change], on_one_machine: bool = False) -> tuple[Roster, Answers]:
    """Sign and send a roster with that change.

    The graph holds from the first round that no node has begun. Nodes that are down get it from their peers.
    """
    operator, config, voters = run.operator_key(), run.config(), _Voters(run, on_one_machine)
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
    """Change the run's graph from the next round on, and return the new roster and the nodes' answers."""
    seed = run.config().seed
    return amend(run, lambda roster: (load_graph(spec, roster.names, seed), spec, roster.members))
