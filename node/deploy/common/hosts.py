"""What `--hosts` says: each node's name, its address, and the login that reaches its machine."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ....errors import InputError
from ....topology.graph import quoted
from ...daemon.addresses import Address, split_port
from .openssh import real_host

FIRST_PORT = 7600


@dataclass(frozen=True)
class Host:
    name: str | None
    address: Address
    login: str


def check_reachable(addresses: Iterable[Address]) -> None:
    """Raise unless every node could use every other's address."""
    addresses = list(addresses)
    for address, times in Counter(addresses).items():
        if address.is_wildcard:
            raise InputError(
                f"{address.host} is no address to connect to; name the host as its peers reach it, "
                "and say where to listen with `covey node --bind`"
            )
        if address.is_loopback and not all(other.is_loopback for other in addresses):
            raise InputError(
                f"{address} is a loopback address, which the other hosts cannot reach; give that host's name or "
                "its address on the network"
            )
        if times > 1:
            raise InputError(f"{times} nodes would listen at {address}; give each its own port")


def _parse_entry(entry: str) -> tuple[str | None, str, int | None, str]:
    name, equals, rest = entry.rpartition("=")
    place, *via = re.split(r"\s+via\s+", rest.strip(), maxsplit=1)
    user, at, place = place.rpartition("@")
    try:
        host, port = split_port(place)
    except InputError as error:
        raise InputError(f"--hosts: {error}; write each as [NAME=][USER@]HOST[:PORT], with commas between") from None
    login = via[0] if via else user + at + host
    if login.startswith("-"):
        raise InputError(f"--hosts: {quoted(login)} is no login, as it begins with a dash")
    return name.strip() if equals else None, host if via else real_host(login) or host, port, login


def parse_hosts(text: str, taken: Sequence[Address] = ()) -> list[Host]:
    """Parse `[NAME=][USER@]HOST[:PORT][ via LOGIN],…`. A node without a port gets its host's lowest unused one."""
    entries = [entry for entry in re.split(r"[,\r\n]", text) if entry.strip()]
    if not entries:
        raise InputError("--hosts names no host; write HOST[:PORT], with commas between")
    with ThreadPoolExecutor(8) as pool:  # each asks ssh about aliases
        parsed = list(pool.map(_parse_entry, entries))
    used = {*taken, *(Address.of(host, port) for _, host, port, _ in parsed if port)}
    hosts = []
    for name, host, port, login in parsed:
        address = Address.of(host, port or FIRST_PORT)
        while not port and address in used:
            address = Address(address.host, address.port + 1)
        used.add(address)
        hosts.append(Host(name, address, login))
    check_reachable([*taken, *(host.address for host in hosts)])
    return hosts


def by_name(hosts: Sequence[Host], names: Sequence[str]) -> Mapping[str, Host]:
    """Return the hosts by node name. Those without a name take the names that are left, in order."""
    left = iter([name for name in names if name not in {host.name for host in hosts}])
    return {host.name if host.name is not None else next(left): host for host in hosts}
