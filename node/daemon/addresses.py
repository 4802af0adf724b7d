"""Where a member listens, as a ZeroMQ endpoint."""

import os
import random
import re
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from ...errors import CoveyError, InputError
from ...topology.graph import quoted
from ...topology.roster import ALLOCATED, Member
from ..files import read_json
from ..storage.run_folder import RunFolder

ALLOCATION_FORMAT = 1
EVERYWHERE = "*"
FREE_PORTS = range(20000, 32000)
"""Below the ports that the system hands to outgoing connections, which could take one before its daemon binds."""


def _as_ip(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(OSError, ValueError):
        return ip_address(socket.inet_aton(host))  # which, like every resolver, reads 0 and 127.1 too
    with suppress(ValueError):
        return getattr(ip := ip_address(host), "ipv4_mapped", None) or ip
    return None


def split_port(text: str) -> tuple[str, int | None]:
    """Parse `HOST`, `HOST:PORT`, a bare IPv6 address or `[ADDRESS]:PORT`, or raise `InputError`."""
    match = re.fullmatch(r"(?:\[([\w:.%-]+)\]|(\w[\w.-]*|\*))(?::(\d{1,5}))?", text, re.ASCII)
    if match is None and ":" in text and re.fullmatch(r"[\w:.%-]+", text) and _as_ip(text):
        return text, None
    if match is None or (match[1] and not _as_ip(match[1])):
        raise InputError(f"{quoted(text)} is not a host with an optional port")
    if match[3] and not 0 < int(match[3]) < 1 << 16:
        raise InputError(f"{quoted(text)} has a port that is not from 1 to 65535")
    return match[1] or match[2], int(match[3]) if match[3] else None


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> "Address":
        """Return the address in canonical form. `localhost` could mean either of two, and both ends must agree."""
        return cls("127.0.0.1" if host.lower() == "localhost" else str(_as_ip(host) or host.lower()), port)

    @classmethod
    def parse(cls, text: str, default_port: int = 0) -> "Address":
        host, port = split_port(text)
        return cls.of(host, port or default_port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return (ip := _as_ip(self.host)) is not None and ip.is_loopback

    @property
    def is_wildcard(self) -> bool:
        return self.host == EVERYWHERE or ((ip := _as_ip(self.host)) is not None and ip.is_unspecified)

    @property
    def is_here(self) -> bool:
        return Address(self.host, 0).fault() is None

    def resolved(self) -> "Address":
        with suppress(OSError, UnicodeError):
            return Address(str(socket.getaddrinfo(self.host, None)[0][4][0]), self.port)
        return self

    def fault(self) -> str | None:
        """Return why this machine cannot listen there, or None if it can."""
        try:
            host = "0.0.0.0" if self.is_wildcard else self.host
            family, kind, _, _, place = socket.getaddrinfo(host, self.port, type=socket.SOCK_STREAM)[0]
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(place)
        except (OSError, UnicodeError) as error:
            return str(getattr(error, "strerror", error))
        return None


def free_ports(host: str = EVERYWHERE) -> Iterator[int]:
    shuffled = random.SystemRandom().sample(FREE_PORTS, len(FREE_PORTS))
    return (port for port in shuffled if Address(host, port).fault() is None)


def _bound(advertised: str, bind: str | None) -> Address:
    """Return the address to bind. The advertised one may be a router's, or resolve differently here."""
    address = Address.parse(advertised)
    if bind:
        try:
            return Address.parse(bind, address.port).resolved()
        except InputError as error:
            raise InputError(f"--bind: {error}") from None
    return address if _as_ip(address.host) and address.is_here else Address(EVERYWHERE, address.port)


def check_can_listen(advertised: str, bind: str | None) -> None:
    if fault := (address := _bound(advertised, bind)).fault():
        raise InputError(f"cannot listen on {address}: {fault}; free that port, or give the node another")


def address_of(run: RunFolder, member: Member) -> str | None:
    """Return the member's address, or None on `ipc` and for a node that Slurm has not placed yet."""
    if member.address != ALLOCATED:
        return member.address
    note = run.node(member.name).allocation
    return str(read_json(note, ALLOCATION_FORMAT, "task")["address"]) if note.exists() else None


def _socket_folder(run: RunFolder) -> Path:
    # Not in the run folder, and not under TMPDIR: a socket's path may have only about 100 bytes.
    return Path("/tmp", f"covey-{os.getuid()}-{sha256(os.fsencode(run.path.resolve())).hexdigest()[:16]}")


def _check_private(folder: Path) -> None:
    with suppress(FileNotFoundError):
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise CoveyError(f"{folder} is not a folder that only you can open; remove it, or use --transport tcp")


def _socket_file(run: RunFolder, member: Member) -> Path:
    return _socket_folder(run) / sha256(member.name.encode()).hexdigest()[:16]


def endpoint(run: RunFolder, member: Member) -> str:
    if member.address:
        return f"tcp://{address_of(run, member)}"
    _check_private(_socket_folder(run))
    return f"ipc://{_socket_file(run, member)}"


def listening_endpoint(run: RunFolder, member: Member, bind: str | None) -> str:
    if member.address:
        return f"tcp://{_bound(address_of(run, member) or member.address, bind)}"
    _socket_folder(run).mkdir(0o700, exist_ok=True)
    return endpoint(run, member)


def remove_socket(run: RunFolder, member: Member) -> None:
    """Remove the member's socket file, and the folder if that was the last in it."""
    with suppress(OSError):
        _socket_file(run, member).unlink(missing_ok=True)
        _socket_folder(run).rmdir()
