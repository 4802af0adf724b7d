"""`covey node`: one daemon in the foreground, started by a person, systemd or Slurm."""

from contextlib import nullcontext

from ...errors import InputError
from ...topology.graph import listed, quoted
from ...topology.roster import Roster
from ..config.schema import Config
from ..control.progress import Progress, announce
from ..control.runs import extend, take_up, threads_for
from ..daemon.addresses import address_of, check_can_listen
from ..daemon.descriptors import check_descriptors_in
from ..daemon.supervision import OwnSupervision
from ..storage.keys import SecretKey
from ..storage.run_folder import RunFolder
from . import slurm


def _own_name(run: RunFolder) -> str:
    roster = run.roster().roster
    if roster.is_allocated and slurm.is_task():
        return slurm.own_name(roster)
    keyed = [member.name for member in roster.members if run.key_file(member.name).exists()]
    if run.own_key:
        public = SecretKey.load(run.own_key).public
        keyed = [member.name for member in roster.members if member.key == public]
    if not keyed:
        holder = f"{run.own_key} is not" if run.own_key else f"{run.path} does not hold"
        raise InputError(f"{holder} the key of one of the run's nodes; give --key the secret file of `covey keygen`")
    if len(keyed) > 1 and slurm.tasks() == len(keyed):  # any other step is only where a site happens to work
        return slurm.own_name_among(roster, keyed)
    if len(keyed) > 1:
        hint = "start them with srun" if roster.is_allocated else "say which to be with --name"
        hint += f", or give srun --ntasks {len(keyed)}" if slurm.is_task() else ""
        raise InputError(f"the nodes of {run.path} are {listed(roster.names, 20)}; {hint}")
    return keyed[0]


def _check_key(run: RunFolder, roster: Roster, name: str) -> None:
    if not (path := run.key_file(name)).exists():
        raise InputError(f"{path} is missing; use the folder that `covey pack` made for {quoted(name)}, or give --key")
    if SecretKey.load(path).public != roster.member(name).key:
        raise InputError(f"{path} is not the key that the roster lists for node {quoted(name)}")


def _check_own_data(run: RunFolder, roster: Roster, config: Config) -> None:
    """A site that edits its path may drop the pattern, and would then train on a small share of its data."""
    if roster.has_own_data and "{node}" not in config.data and ".py:" not in config.task and len(roster.names) > 1:
        raise InputError(
            f"{run.config_file}: each node of this run has its own data, but {config.data} would be split among them "
            "all; put {node} in the path, and name the file, its folder or a link to it after this node"
        )


def _check_not_left_behind(run: RunFolder, roster: Roster, name: str, rounds: int) -> None:
    others = [run.node(other) for other in roster.names if other != name]
    have_left = all(other.history().state(bool(other.pid()), rounds) == "finished" for other in others)
    if others and have_left and run.node(name).history().round < rounds:
        raise InputError(f"the other nodes have finished and left; use `covey resume {run.path}` to finish this one")


def serve(run: RunFolder, name: str | None, bind: str | None, rounds: int | None) -> int:
    """Run one daemon in this process, with its progress in plain lines. Returns the exit status."""
    name = _own_name(run) if name is None else name
    roster = run.roster(name).roster
    run.check_writable([name])
    run.node(name).claim()
    supervision = OwnSupervision(run.node(name))  # before the user's code is loaded, which may start processes
    with slurm.meeting(run, roster, name, bind) if roster.is_allocated else nullcontext():
        _check_key(run, roster, name)
        extend(run, rounds)
        config = run.config()
        _check_own_data(run, roster, config)
        if roster.is_local:
            _check_not_left_behind(run, roster, name, config.rounds)
        if address := address_of(run, roster.member(name)):
            check_can_listen(address, bind)
        experiment = take_up(run, [name])
        check_descriptors_in(run, experiment)
    announce(experiment.task.notices)
    from ..daemon.process import Placement, run_daemon

    threads = (slurm.is_task() and slurm.cpus()) or threads_for(run, roster, name)
    with Progress(run, [name], config.rounds).following():
        return run_daemon(run, experiment, name, Placement(threads, supervision, bind))
