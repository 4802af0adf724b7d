"""A cluster whose nodes run at the addresses that `--hosts` lists. More can be added later."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ....errors import InputError
from ....settings import SettingError
from ....topology.graph import Graph, listed
from ....topology.load import is_shape, load_graph
from ....topology.roster import Member
from ...config.schema import Config
from ...control import membership
from ...control.commands import amend
from ...daemon.addresses import Address
from ...storage.keys import SecretKey, load_public
from .cluster import Cluster, Location
from .hosts import Host, by_name, parse_hosts


def _assign_hosts(config: Config, hosts: Sequence[Host]) -> tuple[Graph, Mapping[str, Host]]:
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


class ListedHosts(Cluster):
    after_adding = "`covey pack` makes its folder"
    """What `covey add` says of how the new node starts."""

    def location_of(self, host: Host) -> Location:
        """Return what the roster records of a host."""
        return str(host.address), None

    def place(self, config: Config) -> tuple[Graph, Mapping[str, Location]]:
        graph, hosts = _assign_hosts(config, parse_hosts(config.hosts or ""))
        return graph, {name: self.location_of(host) for name, host in hosts.items()}

    def adding(self, member: Member) -> AbstractContextManager[None]:
        """Return a context in which a new member is put on the roster, for a way that also starts its daemon."""
        return nullcontext()

    def add(self, host: str, public_key: Path | None, topology: str | None) -> membership.Added:
        self.run.operator_key()
        roster, secret = self.run.roster().roster, SecretKey()
        key = load_public(public_key) if public_key else secret.public
        new, *more = parse_hosts(host, [Address.parse(member.address or "") for member in roster.members])
        if more:
            raise InputError("add one node at a time")
        member = Member(membership.new_name(self.run.config(), roster, new.name), key, *self.location_of(new))
        change = membership.addition(self.run, roster, member, None if public_key else secret, topology)
        with self.adding(member):
            _, answers = amend(self.run, change)
        return membership.Added(member, answers, self.after_adding)
