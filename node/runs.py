"""Starts and resumes the daemons of one machine. Cheap checks come before torch is imported."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError
from ..text import printable
from ..topology.graph import listed
from .config import Config
from .config_file import locating
from .founding import check_members, choose_folder, found, local_members
from .naming import first_graph
from .operating import TopologyWatch
from .progress import Progress, announce
from .run_folder import RunFolder

if TYPE_CHECKING:
    from .experiment import Experiment


def start(config: Config, out: str | Path | None, quiet: bool = False) -> tuple[RunFolder, bool]:
    """Make a run and see it through. Returns its folder, and whether it was interrupted."""
    run = choose_folder(out)
    graph = first_graph(config)
    check_members(config, graph.names)
    from .experiment import prepare

    experiment = prepare(config, graph.names, graph.names)
    found(run, experiment.config, graph, *local_members(config, graph.names))
    run.save_encoding(experiment.task.encoding)
    return run, _fly(run, experiment, graph.names, quiet)


def reopen(run: RunFolder, founders: Sequence[str], local: Sequence[str]) -> "Experiment":
    from .experiment import prepare

    names = [*founders, *(name for name in local if name not in founders)]
    with locating(run.config_file, {}):
        return prepare(run.config(), names, local, run.encoding())


def extend(run: RunFolder, rounds: int | None) -> None:
    config = run.config()
    if rounds is not None and rounds != config.rounds:
        if rounds < config.rounds:
            raise InputError(f"--rounds counts from the start of the run, so give more than its {config.rounds}")
        run.save_config(config.model_copy(update={"rounds": rounds}))


def resume(run: RunFolder, rounds: int | None = None, quiet: bool = False) -> bool:
    """Go on with a run on this machine. Returns whether it was interrupted."""
    roster = run.roster().roster
    if running := [name for name in roster.names if run.node(name).pid()]:
        raise InputError(f"{listed(running)} still run; use `covey stop` first, or `covey node` to bring back one node")
    experiment = reopen(run, roster.founders, roster.names)
    if rounds is not None:
        extend(run, rounds)
        experiment = experiment.lasting(rounds)
    return _fly(run, experiment, roster.names, quiet)


def _fly(run: RunFolder, experiment: "Experiment", names: Sequence[str], quiet: bool) -> bool:
    from .launcher import Flock

    config = experiment.config
    if not quiet:
        announce(experiment.task.notices)
        about = f"{len(names)} nodes, {config.method} ({config.mode}) on {config.data}, topology {config.topology}"
        print(printable(f"{run.path}: {about}"))
    with Progress(run, names, config.rounds, quiet) as progress:
        watch = TopologyWatch(run, config.topology, progress.say)
        flock = Flock(run, experiment, names)
        reported: set[str] = set()

        def look() -> None:
            progress.refresh()
            for name in flock.statuses.keys() - reported:
                reported.add(name)
                progress.gone.add(name)
                if flock.statuses[name] < 0:
                    progress.say(f"node {name} was killed by signal {-flock.statuses[name]}")
            watch.check()

        flock.wait(look)
    return flock.interrupts > 0


def serve(run: RunFolder, name: str, bind: str | None) -> int:
    """Run one daemon in this process, with its progress in plain lines. Returns the exit status."""
    roster = run.roster(name).roster
    run.node(name).claim()
    rounds, others = run.config().rounds, [run.node(other) for other in roster.names if other != name]
    if (
        others
        and roster.is_local
        and all(other.history().state(bool(other.pid()), rounds) == "finished" for other in others)
    ):
        if run.node(name).history().round < rounds:
            raise InputError(
                f"the other nodes have finished and left; use `covey resume {run.path}` to finish this one"
            )
    experiment = reopen(run, roster.founders, [name])
    announce(experiment.task.notices)
    from .process import Placement, cores, run_daemon

    host = (roster.members[roster.names.index(name)].address or "").rpartition(":")[0]
    housemates = sum((member.address or "").rpartition(":")[0] == host for member in roster.members)
    with Progress(run, [name], rounds).following():
        return run_daemon(run, experiment, name, Placement(max(1, cores() // housemates), bind))
