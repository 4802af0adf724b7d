"""The operator's commands to a run whose daemons Covey starts over SSH."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from ....errors import CoveyError, InputError
from ....topology.graph import listed
from ....topology.roster import Member, Roster
from ...config.schema import Config
from ...control import commands
from ...control.progress import announce
from ...control.runs import extend, introduce
from ...daemon.answers import reports_in
from ...storage.history import History
from ...storage.run_folder import RunFolder
from .. import by_hand, surveys
from ..planning import founding
from .fleet import Fleet, Machine, in_batches
from .following import follow


def _require_all(fleet: Fleet) -> None:
    if fleet.lost:
        raise InputError("\n".join(map(str, fleet.lost.values())))


def _mention_lost(fleet: Fleet, consequence: str) -> None:
    announce(f"{error} ({listed(fleet.machines[login].names)} {consequence})" for login, error in fleet.lost.items())


def _agree(run: RunFolder, fleet: Fleet) -> list[str]:
    fleet.each(Machine.install)
    found = fleet.each(lambda machine: machine.call("survey", machine.names))
    _require_all(fleet)
    first, *_ = found
    if others := [login for login, (_, digest) in found.items() if digest != found[first][1]]:
        raise InputError(
            f"{run.config().data} is not the same file on {listed([first])} and {listed(others)}, but the nodes would "
            "split it as one; if each has its own data, put {node} in the path"
        )
    return surveys.agree(run, {name: each for text, _ in found.values() for name, each in json.loads(text).items()})


def _prepare(fleet: Fleet, names: Collection[str], said: Collection[str] = ()) -> None:
    def prepare(machine: Machine) -> list[str]:
        machine.install()
        addresses = {member.name: member.address for member in machine.members if member.name in names}
        return list(machine.call("prepare", addresses)) if addresses else []

    announce(notice for notices in fleet.each(prepare).values() for notice in notices if notice not in said)


def _start(fleet: Fleet, names: Collection[str]) -> None:
    fleet.each(lambda machine: any(name in names for name in machine.names) and machine.call("start"))
    _mention_lost(fleet, "will be waited for until network.join is up; `covey resume` starts what is missing")


def _see_through(run: RunFolder, fleet: Fleet, quiet: bool) -> None:
    if not quiet:
        introduce(run)
    follow(run, fleet, quiet)
    _collect(fleet)


def _collect(fleet: Fleet) -> None:
    fleet.each(Machine.look)
    fleet.each(Machine.fetch_models)
    _mention_lost(fleet, "may have results that `covey gather` can fetch later")


def start(run: RunFolder, config: Config, quiet: bool) -> None:
    """Make a run, start it on the hosts and follow it to its end. Nothing starts unless every host is ready."""
    with _ready(run, config) as fleet:
        _start(fleet, run.roster().roster.names)
        _see_through(run, fleet, quiet)


def _ready(run: RunFolder, config: Config) -> Fleet:
    with founding(run, config, over_ssh=True):
        roster, fleet = run.roster().roster, Fleet(run)
        try:
            _require_all(fleet.connect(roster.members))
            _prepare(fleet, roster.names, said=_agree(run, fleet))
            _require_all(fleet)
        except BaseException:
            fleet.close()
            raise
    return fleet


@contextmanager
def _looked_at(run: RunFolder, members: Iterable[Member], prompts: bool = True) -> Iterator[Fleet]:
    with Fleet(run) as fleet:
        fleet.connect(members, prompts).each(Machine.look)
        yield fleet


def resume(run: RunFolder, rounds: int | None, quiet: bool) -> None:
    """Start the nodes that do not run, and follow them all."""
    roster = run.roster().roster
    with _looked_at(run, roster.members) as fleet:
        if not fleet.reached:
            _require_all(fleet)
        names = set(roster.names) - set(fleet.running)
        if fleet.running:
            total = run.config().rounds
            if rounds not in (None, total):
                raise InputError(f"{listed(fleet.running)} still run; use `covey stop` before changing the rounds")
            names = {name for name in names if run.node(name).history().state(False, total) != "finished"}
        extend(run, rounds)
        announce(commands.take_up_saved_topology(run))
        _prepare(fleet, names)
        _start(fleet, names)
        _see_through(run, fleet, quiet)


@contextmanager
def starting(run: RunFolder, member: Member) -> Iterator[None]:
    """Checks that a new member's host is ready, and starts it there once the block has put it on the roster."""
    with Fleet(run) as fleet:
        _prepare(fleet.connect([member]), [member.name])
        _require_all(fleet)
        yield
        fleet.each(Machine.install)
        _start(fleet, [member.name])


def _halt(fleet: Fleet) -> None:
    fleet.each(lambda machine: machine.call("halt", machine.names))

    def left() -> list[str]:
        fleet.each(Machine.look)
        return fleet.running

    commands.await_exit(left)


def halt(run: RunFolder, members: Sequence[Member]) -> tuple[list[str], list[str]]:
    """Stop whichever of these still run. Returns their names, and those on hosts that cannot be reached."""
    running, lost = [], []
    for batch in in_batches(members):
        with _looked_at(run, batch) as fleet:
            running += fleet.running
            _halt(fleet)
            lost += [name for login in fleet.lost for name in fleet.machines[login].names]
    return running, lost


def _failure(history: History, pid: int | None) -> str | None:
    """Why a daemon that has exited did not stop as it should. One that had not begun its log has lost nothing."""
    if not history.start or pid not in (None, history.start["pid"]):
        return None
    if history.exit is None:
        return "it ended without a last checkpoint"
    return str(history.exit["reason"]).rpartition("\n")[2] if history.exit["state"] == "failed" else None


def stop(run: RunFolder) -> tuple[list[str], dict[str, str], list[str]]:
    """Stop a run of any kind.

    Returns the nodes that stopped, those that failed instead, with the reason, and those of which nothing is known.
    """
    roster = run.roster().roster
    held = {name: pid for name in roster.names if (pid := run.node(name).pid())}
    stopped = commands.stop(run)
    halted, lost = halt(run, roster.members) if roster.is_over_ssh else ([], [] if roster.is_local else roster.names)
    unknown = [name for name in lost if name not in stopped and not run.node(name).history().exit]
    ended = [name for name in roster.names if name in stopped or name in halted]
    logged = [name for name in ended if name in held or name not in lost]  # any other's log here is an old copy
    failed = {name: reason for name in logged if (reason := _failure(run.node(name).history(), held.get(name)))}
    return [name for name in ended if name not in failed], failed, unknown


def look(run: RunFolder, members: Sequence[Member]) -> dict[str, bool]:
    """Copy these members' logs. Returns whether each runs, for those whose hosts can be reached."""
    runs: dict[str, bool] = {}
    for batch in in_batches(members):
        with _looked_at(run, batch, prompts=False) as fleet:
            runs |= {name: name in machine.running for machine in fleet.reached for name in machine.names}
    return runs


def _running_by_hand(run: RunFolder, roster: Roster) -> list[str]:
    """Raises if none runs and nothing is known here of any, as there is then nothing to sum up."""
    held = [name for name in roster.names if run.node(name).pid()]
    answering = reports_in(commands.query(run, roster.members)) if run.operator_key_file.exists() else {}
    running = [name for name in roster.names if name in held or name in answering]
    if not running and not any(run.node(name).events.exists() for name in roster.names):
        raise by_hand.NoLogsError(by_hand.advice(run, roster.names))
    return running


def gather(run: RunFolder) -> list[str]:
    """Copy the logs and the final models. Returns the names of the nodes that still run."""
    roster = run.roster().roster
    run.check_writable(roster.names if roster.is_over_ssh else ())
    if roster.is_by_hand:  # its files are copied by hand too
        return _running_by_hand(run, roster)
    if not roster.is_over_ssh:
        return [name for name in roster.names if run.node(name).pid()]
    running, lost = list[str](), list[CoveyError]()
    for batch in in_batches(roster.members):
        with Fleet(run) as fleet:
            _collect(fleet.connect(batch))
            running += fleet.running
            lost += fleet.lost.values()
    if len(lost) == len({member.login for member in roster.members}):
        raise InputError("\n".join(map(str, lost)))
    return running
