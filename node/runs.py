"""Starts and resumes a run's daemons. Cheap checks come before torch is imported."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError
from ..text import counted, printable
from ..topology.graph import Graph, listed
from ..topology.roster import Roster
from .addresses import Address, address_of
from .config import Config
from .config_file import locating
from .founding import check_members, choose_folder, found, local_members
from .naming import first_graph
from .operating import RosterCourier, TopologyWatch, take_up_saved_topology
from .progress import Progress, announce
from .run_folder import RunFolder

if TYPE_CHECKING:
    from .experiment import Experiment


def start(
    config: Config, out: str | Path | None, quiet: bool = False, graph: Graph | None = None
) -> tuple[RunFolder, bool]:
    """Make a run and see it through. Returns its folder, and whether it was interrupted."""
    run = choose_folder(out)
    if config.hosts is not None:
        from .cluster import remote

        remote.start(run, config, quiet)
        return run, False
    graph = graph or first_graph(config)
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
        experiment = prepare(run.config(), names, local, run.encoding())
    for name in local:
        history = run.node(name).history()
        if history.round and history.start.get("data") not in (None, experiment.fingerprint(name)):
            raise InputError(
                f"the data of node {name} is not what it was when the run began, so rows that it trained on could now "
                f"be held out; put {experiment.config.data} back as it was, or start a new run"
            )
    return experiment


def extend(run: RunFolder, rounds: int | None) -> None:
    config = run.config()
    if rounds is not None and rounds != config.rounds:
        if rounds < config.rounds:
            raise InputError(f"--rounds counts from the start of the run, so give more than its {config.rounds}")
        with run.locked():
            run.save_config(config.model_copy(update={"rounds": rounds}))


def resume(run: RunFolder, rounds: int | None = None, quiet: bool = False) -> bool:
    """Go on with a run that Covey started. Returns whether it was interrupted."""
    roster = run.roster().roster
    if roster.is_over_ssh:
        from .cluster import remote

        remote.resume(run, rounds, quiet)
        return False
    if roster.is_allocated:
        raise InputError(f"Slurm starts this run's nodes; go on with `{run.resuming()}`, which takes --rounds")
    if not roster.is_local and not all(Address.parse(member.address or "").is_loopback for member in roster.members):
        raise InputError("this run's nodes are started by hand; go on with `covey node`, which takes --rounds, at each")
    if running := [name for name in roster.names if run.node(name).pid()]:
        raise InputError(f"{listed(running)} still run; use `covey stop` first, or `covey node` to bring back one node")
    experiment = reopen(run, roster.founders, roster.names)
    if rounds is not None:
        extend(run, rounds)
        experiment = experiment.lasting(rounds)
    announce(take_up_saved_topology(run))
    return _fly(run, experiment, roster.names, quiet)


def subject_of(config: Config) -> str:
    """What a run learns from: its data, or a user's task that brings its own."""
    has_own_data = ".py:" in config.task and config.data == Config.model_fields["data"].default
    return Path(config.task).name if has_own_data else config.data


def introduce(run: RunFolder) -> None:
    config, roster = run.config(), run.roster().roster
    about = f"{Path(config.method).name} ({config.mode}) on {subject_of(config)}, topology {roster.eras[-1].source}"
    print(printable(f"{run.path}: {counted(len(roster.names), 'node')}, {about}"), flush=True)


def _fly(run: RunFolder, experiment: "Experiment", names: Sequence[str], quiet: bool) -> bool:
    from .launcher import Flock

    config = experiment.config
    if not quiet:
        announce(experiment.task.notices)
        introduce(run)
    with Progress(run, names, config.rounds, quiet) as progress:
        watch, courier = TopologyWatch(run, config.topology, progress.say), RosterCourier(run)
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
            courier.check()

        flock.wait(look, progress.say, config.network.give_up)
    return flock.interrupts > 0


def threads_for(run: RunFolder, roster: Roster, name: str) -> int:
    """This machine's cores, shared among the nodes that are on it."""
    from .process import cores

    hosts = {member.name: (address_of(run, member) or "").rpartition(":")[0] for member in roster.members}
    return max(1, cores() // list(hosts.values()).count(hosts[name]))
