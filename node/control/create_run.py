"""Makes a new run folder: the config, the keys and the signed roster."""

import secrets
import time
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from ...errors import InputError
from ...settings import SettingError
from ...topology.graph import Graph, listed
from ...topology.roster import Era, Member, Roster
from ..config.schema import Config
from ..daemon.addresses import free_ports
from ..files import write_file
from ..storage.keys import SecretKey
from ..storage.run_folder import RunFolder
from ..storage.signed_roster import SignedRoster
from .progress import announce

LOOPBACK = "127.0.0.1"


def choose_folder(out: str | Path | None) -> RunFolder:
    """The folder asked for, if it is unused, or else a new name under `runs`."""
    if out is None:
        stamp = time.strftime("%Y%m%d-%H%M%S")
        paths = (Path("runs", stamp if number == 1 else f"{stamp}-{number}") for number in count(1))
        out = next(path for path in paths if not path.exists())
    run = RunFolder(Path(out))
    run.check_unused()
    run.check_writable()
    return run


def check_members(config: Config, names: Sequence[str]) -> None:
    leader = config.leader
    if strangers := set(leader.voters) - set(names):
        raise SettingError("leader.voters", f"{listed(strangers)} is no node; the nodes are {listed(names)}")
    if leader.count is not None and leader.count > len(names):
        raise SettingError("leader.count", f"should be at most the number of nodes, {len(names)}")
    if leader.quorum > (sampled := leader.sample_size(len(names))):
        raise SettingError("leader.quorum", f"should be at most the number of nodes that train in a round, {sampled}")


def local_members(config: Config, names: Sequence[str]) -> tuple[list[Member], dict[str, SecretKey]]:
    keys, addresses = {name: SecretKey() for name in names}, (f"{LOOPBACK}:{port}" for port in free_ports(LOOPBACK))
    members = [
        Member(name, keys[name].public, next(addresses) if config.transport == "tcp" else None) for name in names
    ]
    return members, keys


def found(
    run: RunFolder,
    config: Config,
    graph: Graph,
    members: Sequence[Member],
    keys: Mapping[str, SecretKey],
    is_local: bool = True,
) -> None:
    """`keys` holds the secret keys that were made here, for the members that did not bring their own."""
    operator = SecretKey()
    announce(graph.notices)
    eras = (Era.of(graph, config.topology, first_round=1),)
    roster = Roster(secrets.token_hex(8), 0, operator.public, tuple(members), graph.names, eras, is_local)
    signed = SignedRoster.sign(roster, operator)
    run.check_unused()
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        run.operator_key_file.parent.mkdir(0o700)  # of two commands given one folder, only one gets past this
        for name in graph.names:
            run.node(name).path.mkdir(parents=True)  # fails for names that this file system takes to be the same
    except OSError as error:
        raise InputError(f"cannot make {error.filename}: {error.strerror}; choose another --out") from None
    operator.save(run.operator_key_file)
    for name, key in keys.items():
        key.save(run.key_file(name))
    run.save_config(config.model_copy(update={"nodes": len(graph.names)}))
    write_file(run.roster_file, signed.content)
