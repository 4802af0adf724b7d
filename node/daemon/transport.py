"""All of ZeroMQ: a daemon's sockets, and the operator's.

A daemon receives on one ROUTER and sends on one DEALER for each peer. On TCP every socket runs CURVE, only listed keys
are let in, and the sender's name comes from its key.
"""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from ...errors import CoveyError
from ...protocol import wire
from ...protocol.messages import MAX_CHUNK, OPERATOR, Envelope, Message, Report, RosterUpdate, Want
from ...topology.roster import Member, Roster
from ..storage.events import NodeState
from ..storage.keys import SecretKey
from . import descriptors
from .answers import Answers, Silence, read_answer
from .rate_limit import RateLimiter

CURVE_OVERHEAD = 64
SEND_QUEUE = 64
RECEIVE_QUEUE = 16
MAX_SOCKETS = 4096
CURVE_THREADS = 4
"""ZeroMQ encrypts in its I/O threads, so with one a leader would have a single core for all its links."""
READ_BATCH = 64
BATCH_HEADER_BYTES = 1 << 16
LINGER_MS = 500
RECONNECT_TIMEOUTS = 2
ZAP_ENDPOINT = "inproc://zeromq.zap.01"
GROUP_SIZE = 64
HOUR_MS = 3_600_000

# Plain integers, as arithmetic on pyzmq's enums costs more than a send.
_NOW, _NOW_AND_MORE, _READABLE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE), int(zmq.POLLIN)

Socket = zmq.Socket[bytes]


@dataclass(frozen=True)
class Contact:
    endpoint: str
    key: str

    @property
    def encrypted(self) -> bool:
        return not self.endpoint.startswith("ipc://")


@dataclass(frozen=True)
class Incoming:
    envelope: Envelope
    data: bytes | memoryview
    size: int
    route: bytes


def _context(threads: int = 1) -> zmq.Context[Socket]:
    context: zmq.Context[Socket] = zmq.Context(threads)
    context.max_sockets = MAX_SOCKETS
    return context


def _socket(context: zmq.Context[Socket], kind: int, timeout: float) -> Socket:
    socket = context.socket(kind)
    socket.linger, socket.ipv6 = 0, True
    socket.sndhwm, socket.rcvhwm = SEND_QUEUE, RECEIVE_QUEUE
    socket.maxmsgsize = max(MAX_CHUNK, wire.MAX_HEADER) + CURVE_OVERHEAD
    # After a partition TCP would back off for minutes; a fresh connection is there at once.
    socket.tcp_maxrt, socket.connect_timeout = int(4000 * timeout), int(1000 * timeout)
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 60
    socket.reconnect_ivl, socket.reconnect_ivl_max = 20, 250
    return socket


def _secure(socket: Socket, key: SecretKey, contact: Contact) -> None:
    if contact.encrypted:
        socket.curve_secretkey, socket.curve_publickey = key.secret.encode(), key.public.encode()
        socket.curve_serverkey = contact.key.encode()


def _connect(socket: Socket, contact: Contact) -> None:
    try:
        socket.connect(contact.endpoint)
    except zmq.ZMQError as error:
        raise CoveyError(f"cannot connect to {contact.endpoint}: {zmq.strerror(error.errno or 0)}") from None


class Transport:
    """`deliver` is called with each batch of messages, and `refuse` with a sender and what was wrong."""

    def __init__(
        self,
        listen: str,
        key: SecretKey,
        timeout: float,
        model_size: int,
        deliver: Callable[[list[Incoming]], None],
        refuse: Callable[[str, str], None],
    ) -> None:
        self._key, self._timeout, self._deliver, self._refuse = key, timeout, deliver, refuse
        self._encrypted = Contact(listen, key.public).encrypted
        self._members: dict[str, Member] = {}
        self._names: dict[str, str] = {}
        self._dealers: dict[str, Socket] = {}
        self._fast_lanes: dict[str, Socket] = {}
        self._needs_fast_lanes = descriptors.has_fast_lanes(self._encrypted, model_size)
        self._budget = descriptors.Budget.of_this_process(self._needs_fast_lanes)
        self._blocked_since: dict[str, float] = {}
        self._limiters: defaultdict[str, RateLimiter] = defaultdict(RateLimiter)
        self._context = _context(CURVE_THREADS if self._encrypted else 1)
        self._loop = asyncio.get_running_loop()
        self._router = router = _socket(self._context, zmq.ROUTER, timeout)
        router.backlog = 1024
        self._watched: list[Socket] = []
        if self._encrypted:
            self._authenticator = self._context.socket(zmq.REP)
            self._authenticator.bind(ZAP_ENDPOINT)
            self._watch(self._authenticator, self._check_keys)
            router.curve_secretkey, router.curve_server = key.secret.encode(), True
            router.zap_domain, router.zap_enforce_domain = b"covey", True  # without the authenticator, deny all
        try:
            router.bind(listen)
        except zmq.ZMQError as error:
            raise CoveyError(f"cannot listen on {listen}: {zmq.strerror(error.errno or 0)}") from None
        self._watch(router, self._read)

    def _watch(self, socket: Socket, read: Callable[[], None]) -> None:
        self._watched.append(socket)
        self._loop.add_reader(socket.fileno(), read)
        self._loop.call_soon(read)  # the descriptor signals only changes

    def admit(self, roster: Roster, locate: Callable[[Member], str]) -> None:
        """Talk only to this roster's members from now on. `locate` is called only when one is first connected to."""
        members = {member.name: member for member in roster.members}
        for name in [name for name in self._dealers if members.get(name) != self._members[name]]:
            self._disconnect(name)
        self._members, self._locate = members, locate
        self._names = {member.key: member.name for member in roster.members} | {roster.operator: OPERATOR}

    def _check_keys(self) -> None:
        while not self._authenticator.closed and self._authenticator.get(zmq.EVENTS) & _READABLE:  # type: ignore[operator]
            version, request, _, address, _, mechanism, *credentials = self._authenticator.recv_multipart()
            key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
            listed = key.decode() in self._names
            if not listed:
                self._refuse(address.decode(), f"its key {key.decode()} is not on the roster")
            self._authenticator.send_multipart([version, request, b"200" if listed else b"400", b"", key, b""])

    def _read(self) -> None:
        router, batch, header_bytes = self._router, [], 0
        if router.closed:
            return
        for _ in range(READ_BATCH):
            try:
                route = router.recv(_NOW)
            except zmq.Again:
                break
            frames = [router.recv(_NOW, copy=False)]
            while frames[-1].more:
                frames[2:] = [router.recv(_NOW, copy=False)]  # keeps at most three
            if incoming := self._open(route, frames):
                batch.append(incoming)
                header_bytes += len(frames[0])
            if header_bytes > BATCH_HEADER_BYTES:
                self._loop.call_soon(self._read)
                break
        else:
            self._loop.call_soon(self._read)  # more is waiting, but timers and the worker get their turn first
        if batch:
            self._deliver(batch)

    def _open(self, route: bytes, frames: list[zmq.Frame]) -> Incoming | None:
        authenticated = None
        if self._encrypted:
            key = str(frames[0].get("User-Id"))
            if (authenticated := self._names.get(key)) is None:
                self._refuse(key, "its key was revoked")
                return None
        try:
            envelope = self._decode(frames, authenticated)
        except wire.Malformed as error:
            self._refuse("a local process" if authenticated is None else authenticated or "the operator", str(error))
            if isinstance(error, wire.OtherVersion):
                self.reply(route, Report({}))  # its first byte tells the sender our version
            return None
        return Incoming(envelope, frames[1].buffer if len(frames) > 1 else b"", sum(map(len, frames)), route)

    def _decode(self, frames: list[zmq.Frame], authenticated: str | None) -> Envelope:
        if len(frames) > 2:
            raise wire.Malformed("a message of more than two frames")
        if authenticated is None:
            return wire.decode(frames[0].buffer)
        limiter = self._limiters[authenticated]
        if limiter.is_exceeded():
            raise wire.Malformed("it floods this node, so what is over its rate limit is dropped unread")
        with limiter.charging(len(frames[0])):
            envelope = wire.decode(frames[0].buffer)
        if envelope.sender != authenticated:
            raise wire.Malformed(f"it claims to be {envelope.sender or 'the operator'}")
        if isinstance(envelope.message, RosterUpdate):
            limiter.charge_for_signature(len(frames[-1]))
        return envelope

    def send(self, to: str, envelope: Envelope, data: bytes | memoryview | None) -> int:
        """Send a message, and return the bytes queued: 0 if the peer is not connected or has stopped reading."""
        if to not in self._members:
            return 0
        dealer, header = self._dealers.get(to) or self._connect_to(to, self._dealers), wire.encode(envelope)
        if self._needs_fast_lanes and isinstance(envelope.message, Want) and self._send_on_fast_lane(to, header):
            return len(header)
        try:
            dealer.send(header, _NOW if data is None else _NOW_AND_MORE)
            if data is not None:
                dealer.send(data, _NOW, copy=False)
        except zmq.Again:
            self._reconnect_if_blocked(to)
            return 0
        self._blocked_since.pop(to, None)
        return len(header) + len(data or b"")

    def _send_on_fast_lane(self, to: str, header: bytes) -> bool:
        """Send a request on a second connection, and return whether that worked.

        Behind this node's own chunks, it would leave the link idle in the other direction. The second connection
        queues while it connects, as requests must not overtake each other.
        """
        try:
            (self._fast_lanes.get(to) or self._connect_to(to, self._fast_lanes, queues=True)).send(header, _NOW)
        except zmq.Again:
            self._fast_lanes.pop(to).close()  # refused or full, so the next request connects afresh
            return False
        return True

    def _connect_to(self, name: str, sockets: dict[str, Socket], queues: bool = False) -> Socket:
        member = self._members[name]
        contact = Contact(self._locate(member), member.key)
        if name not in self._dealers:  # a new roster may ask for more than was checked at the start
            self._budget.check("this node", len(self._dealers) + 1)
        sockets[name] = dealer = _socket(self._context, zmq.DEALER, self._timeout)
        _secure(dealer, self._key, contact)
        dealer.immediate, dealer.rcvhwm = not queues, 1
        _connect(dealer, contact)
        return dealer

    def _reconnect_if_blocked(self, to: str) -> None:
        """ZeroMQ never tries again once its key was refused, as a new member's is until the peer has the roster."""
        now = time.monotonic()
        if now - self._blocked_since.setdefault(to, now) > RECONNECT_TIMEOUTS * self._timeout:
            del self._blocked_since[to]
            self._disconnect(to)

    def _disconnect(self, name: str) -> None:
        self._dealers.pop(name).close()
        if lane := self._fast_lanes.pop(name, None):
            lane.close()

    def broken_links(self) -> list[str]:
        """Return the peers that a send would not reach now."""
        ready = {socket for socket, _ in zmq.zmq_poll([(dealer, zmq.POLLOUT) for dealer in self._dealers.values()], 0)}
        return [name for name, dealer in self._dealers.items() if dealer not in ready]

    def reply(self, route: bytes, report: Report) -> None:
        """Send the operator a report, to which is added what it needs to know of this node's descriptors."""
        report = Report(report.state | {"links": len(self._dealers), "budget": vars(self._budget)})
        self._router.send_multipart([route, wire.encode(Envelope(OPERATOR, 0, 0, 0, report))], _NOW)
        self._loop.call_soon(self._read)  # sending may have swallowed the descriptor's signal

    def close(self) -> None:
        """Close all sockets, giving the last messages a moment to leave."""
        for socket in self._watched:
            self._loop.remove_reader(socket.fileno())
        self._context.destroy(LINGER_MS)


_WRONG_KEY = Silence(NodeState.OTHER_RUN, "what listens there does not have this node's key")
_NO_ANSWER = Silence(NodeState.UNREACHABLE, "the host does not answer")
_CONNECTED = Silence(NodeState.NOT_ANSWERING, "the connection opens, but nothing comes back")
_FINAL_VERDICTS = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: Silence(NodeState.KEY_REFUSED, "it does not accept this operator's key"),
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: _WRONG_KEY,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: _WRONG_KEY,
    zmq.EVENT_CONNECT_RETRIED: Silence(NodeState.UNREACHABLE, "nothing listens there, or the host is unknown"),
    zmq.EVENT_DISCONNECTED: Silence(NodeState.UNREACHABLE, "it closed the connection"),
}


class _Group:
    """The operator's connections to a few daemons. They share a socket, so each takes a single descriptor.

    It has its own context, because only ending one is sure to have freed its descriptors.
    """

    OVERHEAD = 2 + 6 * descriptors.PER_SOCKET
    """The descriptors of the context's two threads, the socket and its monitor."""

    def __init__(self, key: SecretKey, contacts: Mapping[str, Contact], timeout: float) -> None:
        self._context, self._timeout = _context(), timeout
        self._names = {contact.endpoint: name for name, contact in contacts.items()}
        self._routes = {str(index).encode(): name for index, name in enumerate(contacts)}
        self._socket = socket = _socket(self._context, zmq.ROUTER, timeout)
        socket.reconnect_ivl, socket.reconnect_ivl_max = HOUR_MS, 0  # the first failure is the verdict
        self._monitor = socket.get_monitor_socket(zmq.EVENT_CONNECTED + sum(_FINAL_VERDICTS))
        self.sockets = socket, self._monitor
        self.waiting: dict[str, Silence] = {}
        """Those who owe an answer, with the verdict if none comes by the `deadline`."""
        self.deadline = 0.0
        for route, name in self._routes.items():
            socket.connect_routing_id = route  # this and the keys hold for the next connection
            _secure(socket, key, contacts[name])
            _connect(socket, contacts[name])

    def send(self, frames: list[bytes], skipped: Container[str]) -> None:
        self.deadline = time.monotonic() + self._timeout
        for route, name in self._routes.items():
            if name not in skipped:
                self.waiting[name] = _NO_ANSWER
                self._socket.send_multipart([route, *frames], _NOW)

    def collect(self) -> Answers:
        """Return the answers and verdicts that are new."""
        found: Answers = {}
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)
            name = self._names.get(os.fsdecode(event["endpoint"]))
            if name in self.waiting and event["event"] == zmq.EVENT_CONNECTED:
                self.waiting[name] = _CONNECTED
            elif name in self.waiting:
                found.setdefault(name, _FINAL_VERDICTS[zmq.Event(event["event"])])
        for _ in range(2 * len(self._routes)):  # after the events, as a daemon may answer and then exit
            if not self._socket.poll(0):
                break
            route, header, *_ = self._socket.recv_multipart()
            if (name := self._routes[route]) in self.waiting:
                found[name] = read_answer(header)
        if time.monotonic() > self.deadline:
            found = self.waiting | found
        self.waiting = {name: silence for name, silence in self.waiting.items() if name not in found}
        return found

    def close(self) -> None:
        self._context.destroy(0)


class OperatorLink:
    """The operator's connections to some daemons. One without a contact has no address yet.

    As many stay open as the limit on descriptors allows. The other daemons are reached as soon as those have answered.
    """

    def __init__(self, key: SecretKey, places: Mapping[str, Contact | None], timeout: float) -> None:
        self._key, self._timeout, self._names = key, timeout, list(places)
        self._contacts = {name: contact for name, contact in places.items() if contact}
        unplaced = places.keys() - self._contacts
        self._silences = dict.fromkeys(unplaced, Silence(NodeState.NOT_STARTED, "no job has placed it yet"))
        spare = descriptors.require_spare("this command", _Group.OVERHEAD + 1)
        size, names = min(GROUP_SIZE, spare - _Group.OVERHEAD), tuple(self._contacts)
        self._most_open = spare // (size + _Group.OVERHEAD)
        self._batches = [names[start : start + size] for start in range(0, len(names), size)]
        self._open: dict[tuple[str, ...], _Group] = {}

    def close(self) -> None:
        for group in self._open.values():
            group.close()

    def _connect_to(self, batch: tuple[str, ...]) -> _Group | None:
        """Open a group, or return None while the most that may be open all wait for answers."""
        if len(self._open) == self._most_open:
            if (idle := next((names for names, group in self._open.items() if not group.waiting), None)) is None:
                return None
            self._open.pop(idle).close()
        contacts = {name: self._contacts[name] for name in batch if name not in self._silences}
        self._open[batch] = _Group(self._key, contacts, self._timeout)
        return self._open[batch]

    def ask(self, message: Message, data: bytes | None = None) -> Answers:
        """Send it to every daemon that has not been found silent, and wait for the reports."""
        answers: Answers = dict(self._silences)
        frames = [wire.encode(Envelope(OPERATOR, 0, 0, 0, message)), *([] if data is None else [data])]
        for connected in self._open.values():
            connected.send(frames, self._silences)
        unsent = [batch for batch in self._batches if batch not in self._open and not answers.keys() >= set(batch)]
        while len(answers) < len(self._names):
            while unsent and (group := self._connect_to(unsent[0])):
                group.send(frames, self._silences)
                del unsent[0]
            busy = [group for group in self._open.values() if group.waiting]
            left = min(group.deadline for group in busy) - time.monotonic()
            sockets = [(socket, zmq.POLLIN) for group in busy for socket in group.sockets]
            zmq.zmq_poll(sockets, max(0, int(1000 * left) + 1))
            for group in busy:
                answers |= group.collect()
        self._silences = {name: answer for name, answer in answers.items() if isinstance(answer, Silence)}
        return {name: answers[name] for name in self._names}
