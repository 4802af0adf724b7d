"""Adds a node to a run, and removes one, which revokes its key."""

from contextlib import nullcontext
from itertools import count
from pathlib import Path

from ...errors import InputError
from ...topology.graph import Graph, check_name, listed, quoted
from ...topology.load import is_shape, load_graph
from ...topology.roster import Member, Roster
from ..config.schema import Config
from ..control.commands import Change, amend
from ..control.progress import announce
from ..daemon.addresses import Address
from ..daemon.answers import Answers, reports_in
from ..storage.keys import SecretKey, load_public
from ..storage.run_folder import RunFolder
from .hosts import parse_hosts
from .planning import check_keys_differ
from .ssh import remote


def _graph(roster: Roster, names: list[str], spec: str | None, seed: int) -> tuple[Graph, str]:
    """The given topology, or else the one in force for these nodes."""
    source = spec or roster.eras[-1].source
    if spec or is_shape(source):
        try:
            return load_graph(source, names, seed), source
        except InputError as error:
            raise InputError(f"{error}{'' if spec else ', or give another with --topology'}") from None
    graph = roster.newest_graph
    for name in set(roster.names) - set(names):
        graph = graph.without(name)
    if set(graph.names) != set(names) or len(graph.components()) > 1:
        raise InputError(f"{source} would not connect {listed(names)}; give a new graph with --topology")
    return graph, source


def _newcomer(config: Config, roster: Roster, entry: str, key: str) -> Member:
    if roster.is_local or roster.is_allocated:
        raise InputError("nodes can be added only to a run that was made with --hosts")
    host, *more = parse_hosts(entry, [Address.parse(member.address or "") for member in roster.members])
    if more:
        raise InputError("add one node at a time")
    used = set(roster.everyone)
    name = next(str(number) for number in count(len(used)) if str(number) not in used)
    name = name if host.name is None else check_name(host.name)
    if name in roster.names:
        raise InputError(f"the run has a node {quoted(name)}; choose another name, or remove that one first")
    if name not in roster.founders and "{node}" not in config.data and ".py:" not in config.task:
        raise InputError(
            f"{config.data} was split among the first nodes, so there is none for another; "
            "only a run whose --data has {node} in it can grow"
        )
    member = Member(name, key, str(host.address), host.login if roster.is_over_ssh else None)
    check_keys_differ([*roster.members, member])
    return member


def add(run: RunFolder, entry: str, public_key: Path | None, topology: str | None) -> tuple[Member, Answers]:
    """In a run that was started over SSH, the node is started too."""
    run.operator_key()
    config, before, secret = run.config(), run.roster().roster, SecretKey()
    if public_key and before.is_over_ssh:
        raise InputError("--key is for nodes that are started by hand, and this run starts its own over SSH")
    member = _newcomer(config, before, entry, load_public(public_key) if public_key else secret.public)
    graph, source = _graph(before, [*before.names, member.name], topology, config.seed)

    def change(roster: Roster) -> Change:
        if roster.members != before.members:
            raise InputError("another command changed the nodes meanwhile; try again")
        if not public_key:  # first, so that no interruption leaves a member whose key is lost
            secret.save(run.key_file(member.name))
        return graph, source, (*roster.members, member)

    with remote.starting(run, member) if before.is_over_ssh else nullcontext():
        _, answers = amend(run, change)
    return member, answers


def remove(run: RunFolder, name: str, topology: str | None) -> Answers:
    config, leaver = run.config(), run.roster(name).roster.member(name)

    def change(roster: Roster) -> Change:
        members = tuple(member for member in roster.members if member.name != name)
        names = [member.name for member in members]
        if not set(names) & set(config.leader.voters or names):
            raise InputError(f"{quoted(name)} is the last {'voter' if names else 'node'}; use `covey stop` instead")
        if config.leader.sample_size(len(names)) < config.leader.quorum:
            raise InputError(f"without {quoted(name)} no round could reach leader.quorum, {config.leader.quorum}")
        return *_graph(roster, names, topology, config.seed), members

    _, answers = amend(run, change)
    run.key_file(name).unlink(missing_ok=True)
    is_out_of_reach = run.roster().roster.is_by_hand
    if leaver.login is not None:
        is_out_of_reach = bool(remote.halt(run, [leaver])[1])
    if is_out_of_reach and name not in reports_in(answers):
        announce([f"node {quoted(name)} did not answer, so it was not told; if it still runs, end it at its site"])
    return {other: answer for other, answer in answers.items() if other != name}
