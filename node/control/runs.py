"""Starts and resumes a run's daemons. Cheap checks come before torch is imported."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import InputError
from ...text import counted, printable
from ...topology.graph import Graph, listed, quoted
from ...topology.roster import Roster
from ..config.file import locating
from ..config.node_names import first_graph
from ..config.schema import Config
from ..daemon.addresses import Address, address_of
from ..daemon.descriptors import check_descriptors, check_descriptors_in
from ..storage.events import EventReader
from ..storage.run_folder import RunFolder
from .commands import RosterCourier, TopologyWatch, take_up_saved_topology
from .create_run import check_members, choose_folder, found, local_members
from .progress import Progress, announce

if TYPE_CHECKING:
    from ..learning.experiment import Experiment


def start(
    config: Config, out: str | Path | None, quiet: bool = False, graph: Graph | None = None
) -> tuple[RunFolder, bool]:
    """Make a run and see it through. Returns its folder, and whether it was interrupted."""
    run = choose_folder(out)
    if config.hosts is not None:
        from ..deploy.ssh import remote

        remote.start(run, config, quiet)
        return run, False
    graph = graph or first_graph(config)
    check_members(config, graph.names)
    from ..learning import inputs
    from ..learning.experiment import prepare_new

    experiment = prepare_new(config.model_copy(update={"nodes": len(graph.names)}), graph.names)
    check_descriptors(experiment, [graph])
    found(run, experiment.config, graph, *local_members(config, graph.names))
    run.save_encoding(experiment.task.encoding)
    inputs.record(run, experiment)
    return run, run_local(run, experiment, graph.names, quiet)


def reopen(run: RunFolder, local: Sequence[str]) -> "Experiment":
    """Load what the `local` nodes need. Raises if something has changed that their state cannot follow."""
    from ..config.unused import refuse_unused
    from ..learning import inputs
    from ..learning.experiment import check_settings, prepare, unused_in

    roster, config = run.roster().roster, run.config()
    names = max(map(roster.nodes_for, local), key=len)
    begun = [name for name in local if run.node(name).history().round]
    with locating(run.config_file, {}):
        settled = check_settings(config)
        for old in filter(None, (inputs.Inputs.load(run.node(name)) for name in begun)):
            inputs.check_settings_kept(run, old, settled)  # first, or the data or the model would get the blame
        format_1 = any(next(EventReader(run.node(name).events).new()).get("format") == 1 for name in begun)
        experiment = prepare(config, names, local, run.encoding(), format_1)
        if not begun and not roster.is_local:  # `covey init` had no data to build the model with
            refuse_unused(unused_in(experiment, config), frozenset())
    for name in begun:
        for change in inputs.check_kept(run, experiment, name):
            experiment.task.warn("changed", f"since the run last went on, {change}")
    return experiment


def take_up(run: RunFolder, local: Sequence[str]) -> "Experiment":
    """`reopen` the run to start these nodes, and record what they will train with."""
    from ..learning import inputs

    run.check_writable()
    _check_total(run, run.config().rounds, local)
    experiment = reopen(run, local)
    inputs.record(run, experiment)
    return experiment


def _check_total(run: RunFolder, rounds: int, names: Sequence[str]) -> None:
    reached = {name: run.node(name).history().round for name in names}
    if rounds < reached[furthest := max(reached, key=reached.__getitem__)]:
        raise InputError(
            f"the total of {counted(rounds, 'round')} counts from the start of the run, and node {quoted(furthest)} "
            f"has done {reached[furthest]}; give --rounds {reached[furthest]} or more"
        )


def extend(run: RunFolder, rounds: int | None) -> None:
    """Raise or lower the run's total of rounds. A total that a node has already passed is refused."""
    if rounds is not None and rounds != run.config().rounds:
        run.check_writable()
        _check_total(run, Config.parse({"rounds": rounds}).rounds, run.roster().roster.names)
        run.save_total(rounds)


@contextmanager
def new_total(run: RunFolder, rounds: int | None) -> Iterator[None]:
    """`extend` the run, and put the old total back if the block fails."""
    old = run.config().rounds
    extend(run, rounds)
    try:
        yield
    except BaseException:
        if rounds not in (None, old):
            run.save_total(old)
        raise


def resume(run: RunFolder, rounds: int | None = None, quiet: bool = False) -> bool:
    """Go on with a run that Covey started. Returns whether it was interrupted."""
    roster = run.roster().roster
    if roster.is_over_ssh:
        from ..deploy.ssh import remote

        remote.resume(run, rounds, quiet)
        return False
    if roster.is_allocated:
        raise InputError(f"Slurm starts this run's nodes; go on with `{run.resuming()}`, which takes --rounds")
    if not roster.is_local and not all(Address.parse(member.address or "").is_loopback for member in roster.members):
        raise InputError("this run's nodes are started by hand; go on with `covey node`, which takes --rounds, at each")
    if running := [name for name in roster.names if run.node(name).pid()]:
        raise InputError(f"{listed(running)} still run; use `covey stop` first, or `covey node` to bring back one node")
    with new_total(run, rounds):
        experiment = take_up(run, roster.names)
    announce(take_up_saved_topology(run))
    check_descriptors_in(run, experiment)
    return run_local(run, experiment, roster.names, quiet)


def subject_of(config: Config) -> str:
    """What a run learns from: its data, or a user's task that brings its own."""
    has_own_data = ".py:" in config.task and config.data == Config.model_fields["data"].default
    return Path(config.task).name if has_own_data else config.data


def introduce(run: RunFolder) -> None:
    config, roster = run.config(), run.roster().roster
    about = f"{Path(config.method).name} ({config.mode}) on {subject_of(config)}, topology {roster.eras[-1].source}"
    print(printable(f"{run.path}: {counted(len(roster.names), 'node')}, {about}"), flush=True)


def run_local(run: RunFolder, experiment: "Experiment", names: Sequence[str], quiet: bool) -> bool:
    from ..deploy.local import LocalProcesses

    config = experiment.config
    if not quiet:
        announce(experiment.task.notices)
        introduce(run)
    with Progress(run, names, config.rounds, quiet) as progress:
        watch, courier = TopologyWatch(run, config.topology, progress.say), RosterCourier(run)
        processes = LocalProcesses(run, experiment, names)
        reported: set[str] = set()

        def look() -> None:
            progress.refresh()
            for name in processes.statuses.keys() - reported:
                reported.add(name)
                progress.gone.add(name)
                if processes.statuses[name] < 0:
                    progress.say(f"node {name} was killed by signal {-processes.statuses[name]}")
            watch.check()
            courier.check()

        processes.wait(look, progress.say, config.network.give_up)
    return processes.interrupts > 0


def threads_for(run: RunFolder, roster: Roster, name: str) -> int:
    """This machine's cores, shared among the nodes that are on it."""
    from ..daemon.process import cores

    hosts = {member.name: (address_of(run, member) or "").rpartition(":")[0] for member in roster.members}
    return max(1, cores() // list(hosts.values()).count(hosts[name]))
