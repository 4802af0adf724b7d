"""Makes the run folder of a cluster. It needs none of the sites' data or hardware."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree

from msgspec.structs import replace

from ...errors import InputError
from ...settings import SettingError
from ...text import columns, printable
from ...topology.graph import Graph, listed, quoted
from ...topology.load import is_shape, load_graph
from ...topology.roster import ALLOCATED, Member
from ..config.node_names import first_graph
from ..config.schema import Config
from ..control.create_run import check_members, found
from ..files import write_file
from ..storage.keys import SecretKey, load_public
from ..storage.run_folder import RunFolder
from ..storage.signed_roster import SignedRoster
from . import surveys, user_code
from .hosts import Host, by_name, parse_hosts
from .sites import write_files


def _place(config: Config, hosts: Sequence[Host]) -> tuple[Graph, Mapping[str, Host]]:
    if config.nodes not in (None, len(hosts)):
        raise SettingError(
            "nodes", f"is {config.nodes}, but --hosts lists {len(hosts)}; list a host once for each node that it runs"
        )
    if is_shape(config.topology) or all(host.name is not None for host in hosts):
        names = [str(index) if host.name is None else host.name for index, host in enumerate(hosts)]
        return load_graph(config.topology, names, config.seed), dict(zip(names, hosts, strict=True))
    graph = load_graph(config.topology, None, config.seed)
    named = [host.name for host in hosts if host.name is not None]
    if len(graph.names) != len(hosts) or len(set(named) & set(graph.names)) != len(named):
        raise InputError(f"{config.topology}: its nodes are {listed(graph.names, 20)}; give one host for each")
    return graph, by_name(hosts, graph.names)


def _allocated_graph(config: Config) -> Graph:
    tasks = os.environ.get("SLURM_NTASKS")
    if config.nodes is None and is_shape(config.topology) and "{node}" not in config.data:
        return load_graph(config.topology, int(tasks) if tasks else None, config.seed)
    return first_graph(config)


def brought_keys(assignments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """The public keys that `--key NAME=FILE` gives."""
    keys = {}
    for assignment in assignments:
        name = max((name for name in names if assignment.startswith(f"{name}=")), key=len, default=None)
        if name is None:
            raise InputError(f"--key {quoted(assignment)}: write NAME=FILE, where NAME is one of {listed(names)}")
        keys[name] = load_public(Path(assignment.removeprefix(f"{name}=")).expanduser())
    return keys


def check_keys_differ(members: Sequence[Member]) -> None:
    owners: dict[str, str] = {}
    for member in members:
        if (owner := owners.setdefault(member.key, member.name)) != member.name:
            raise InputError(f"{listed([owner, member.name])} have the same key; make one for each with `covey keygen`")


def _settled(config: Config, names: Sequence[str]) -> Config:
    """With every setting checked and filled in, so that no host's defaults come into it."""
    if config.audit:
        raise SettingError("audit", "it reads every node's records in one place; audit a run on one machine instead")
    check_members(config, names)
    from ...methods.common.attacks import faulty_nodes
    from ...tasks.plugins import is_user_code, load_object
    from ..learning.experiment import check_new_settings

    faulty_nodes(config.attack, names, config.seed)
    if config.model and is_user_code(config.model):
        load_object(config.model)
    settled = check_new_settings(config.model_copy(update={"device": "cpu"}))
    return settled.model_copy(update={"device": config.device, "transport": "tcp"})


@contextmanager
def founding(run: RunFolder, config: Config, keys: Sequence[str] = (), over_ssh: bool = False) -> Iterator[None]:
    """Make the folder, and take it away again if what follows fails. With no hosts, Slurm will place the nodes."""
    run.check_unused()
    hosts = None if config.hosts is None else parse_hosts(config.hosts)
    graph, places = _place(config, hosts) if hosts else (_allocated_graph(config), None)
    brought = brought_keys(keys, graph.names)
    made = {name: SecretKey() for name in graph.names if name not in brought}
    members = [
        Member(
            name,
            brought.get(name) or made[name].public,
            str(places[name].address) if places else ALLOCATED,
            places[name].login if places and over_ssh else None,
        )
        for name in graph.names
    ]
    check_keys_differ(members)
    config, code = user_code.collect(_settled(config, graph.names))
    found(run, config, graph, members, made, is_local=False)
    try:
        roster = replace(run.roster().roster, has_own_data="{node}" in config.data)
        write_file(run.roster_file, SignedRoster.sign(roster, run.operator_key()).content)
        write_files(run, code)
        yield
    except BaseException:
        rmtree(run.path, ignore_errors=True)
        raise


def init(run: RunFolder, config: Config, keys: Sequence[str] = ()) -> None:
    """If every site's data happens to be at hand, as on a shared disk, the encoding is settled here and now."""
    with founding(run, config, keys):
        names = run.roster().roster.names
        if "{node}" in config.data and all(Path(config.data.replace("{node}", name)).exists() for name in names):
            surveys.agree(run, surveys.survey(run, names))


def describe(run: RunFolder) -> str:
    """What `init` made, and what to do next."""
    roster, data, path = run.roster().roster, run.config().data, shlex.quote(str(run.path))
    if roster.is_allocated:
        return printable(f"start the nodes with: srun --ntasks {len(roster.names)} covey node {path}")
    lines = [f"`covey pack {path}` makes a folder for each host; start its node there with `covey node FOLDER`"]
    if "{node}" not in data and data != Config.model_fields["data"].default:
        lines.append(f"the nodes split {data} among themselves, so every host needs the same copy of it")
    elif "{node}" in data and run.encoding() is None:
        lines.append("if the sites' data differ in classes or are tables, use `covey survey` and `covey agree` first")
    table = columns([["node", "address"], *([member.name, member.address or ""] for member in roster.members)])
    return "\n".join([table, *map(printable, lines)])
