"""The operator's end of a connection to one host, through the user's own OpenSSH client.

The remote command is always `covey agent`. Names, paths and files travel as msgpack on its standard input, so no shell
ever reads them.
"""

import os
import re
import select
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgpack

from ....errors import CoveyError, InputError
from ..common.openssh import client_command, settings_for

GREETING = b"\ncovey agent\n"
"""Whatever a login script prints comes before this."""
GREETING_TIME = 120.0
CONNECT_TIME = 10
"""For each host on the way, unless the user's SSH config gives it a ConnectTimeout."""
LOGINS_AT_ONCE = 8
"""By default sshd drops connections at random once ten are yet to be authenticated (MaxStartups)."""
DROPPED_WITHIN = 2.5
"""Such a drop is immediate. An attempt that took longer to fail is not repeated."""
RETRY_PAUSES = (0.2, 0.5, 1.0)
DESCRIPTORS_HELD, DESCRIPTORS_TO_START = 3, 5
"""Those that a connection keeps, and how many more it takes while its ssh is being started."""
CLOSING_TIME = 5.0
NOT_FOUND, SSH_FAILED = 127, 255
MAX_PIECE = 1 << 20
"""Of a log or a model, in one answer."""

_NO_SESSION_EXTRAS = ["-T", "-a", "-x", "-oClearAllForwardings=yes", "-oRemoteCommand=none"]
_KEEP_ALIVE = ["-oServerAliveInterval=5", "-oServerAliveCountMax=4"]
# The empty line tells that the login is over, well before Covey has started.
_FIND_AND_RUN = f'echo; for c do command -v "$c" >/dev/null && exec "$c" agent; done; exit {NOT_FOUND}'


class HostLost(CoveyError):
    """The connection failed. It says nothing of the daemons there."""


def _is_proxied(settings: dict[str, str]) -> bool:
    return "proxyjump" in settings or "proxycommand" in settings


def _connect_timeout(settings: dict[str, str]) -> int:
    """Return the user's ConnectTimeout, or else one that allows for the jump hosts, whose time ssh counts."""
    if (own := settings.get("connecttimeout", "")).isdecimal():
        return int(own)
    hops = [f"ssh://{hop.removeprefix('ssh://')}" for hop in settings.get("proxyjump", "").split(",") if hop]
    owns = [settings_for(hop).get("connecttimeout", "") for hop in hops] or [""] * _is_proxied(settings)
    return CONNECT_TIME + sum(int(own) if own.isdecimal() else CONNECT_TIME for own in owns)


class _Server:
    """An sshd that many logins may go to or through."""

    def __init__(self) -> None:
        self.logins, self.retry = threading.Semaphore(LOGINS_AT_ONCE), threading.Lock()


_servers: dict[tuple[str, str] | None, _Server] = {}


def _first_server(login: str, settings: dict[str, str]) -> _Server:
    """All proxies count as one, since a command or an alias may hide which host it is."""
    key = None if _is_proxied(settings) else (settings.get("hostname", login), settings.get("port", ""))
    return _servers.setdefault(key, _Server())


def _programs() -> list[str]:
    """Return the paths at which to look for Covey. A login with no terminal seldom has a virtualenv on its PATH."""
    if chosen := os.environ.get("COVEY_REMOTE"):
        return [re.sub("^~/", "./", chosen)]  # the command starts in the home folder
    own = Path(sys.executable).with_name("covey")
    in_home = [f"./{own.relative_to(Path.home())}"] if own.is_relative_to(Path.home()) else []
    return [str(own), *in_home, "covey", ".local/bin/covey"]


def packed(value: Any) -> bytes:
    """Encode a request or an answer."""
    content: bytes = msgpack.packb(value, unicode_errors="surrogateescape")
    return content


def unpacker() -> Any:
    """Return a decoder for a stream of requests or answers."""
    return msgpack.Unpacker(max_buffer_size=1 << 30, max_array_len=1 << 16, unicode_errors="surrogateescape")


class Connection:
    """With `prompts`, ssh may ask for a password or about a new host key."""

    def __init__(self, login: str, prompts: bool = False) -> None:
        self.login, self._replies = login, unpacker()
        self._log_in(prompts)
        self._await_greeting()
        if (theirs := self._reply()) != (ours := version("covey")):
            self.close()
            raise InputError(f"{login}: it has Covey {theirs}, and this machine {ours}; install the same on both")

    def _log_in(self, prompts: bool) -> None:
        """Start ssh. A connection that a jump host drops at once is tried again, as that host may be busy."""
        settings = settings_for(self.login)
        timeout, server = _connect_timeout(settings), _first_server(self.login, settings)
        options = [*_NO_SESSION_EXTRAS, *([] if prompts else ["-oBatchMode=yes"])]
        if not (prompts and _is_proxied(settings)):  # or typing the jump host's password would count
            options.append(f"-oConnectTimeout={timeout}")
        if settings.get("serveraliveinterval", "0") == "0":
            options += _KEEP_ALIVE
        pauses = RETRY_PAUSES if _is_proxied(settings) and not prompts else ()
        for attempt, pause in enumerate((*pauses, None)):
            with server.retry if attempt else nullcontext(), server.logins:
                began = time.monotonic()
                try:
                    self._start(options)
                    self._await_output(began + timeout + GREETING_TIME)
                    self._first_output = self._read()
                    return
                except HostLost:
                    was_dropped = self._ssh.returncode == SSH_FAILED and time.monotonic() - began < DROPPED_WITHIN
                    if pause is None or not was_dropped:
                        raise
            time.sleep(pause)

    def _start(self, options: list[str]) -> None:
        self._errors, self._said = tempfile.TemporaryFile(), ""  # noqa: SIM115
        command = [
            *client_command(),
            *options,
            "--",
            self.login,
            shlex.join(["sh", "-c", _FIND_AND_RUN, "sh", *_programs()]),
        ]
        try:
            pipe = subprocess.PIPE
            self._ssh = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=self._errors)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}; install OpenSSH's client") from None
        assert self._ssh.stdin and self._ssh.stdout
        self._input, self._output = self._ssh.stdin, self._ssh.stdout

    def _await_output(self, deadline: float) -> None:
        waiting = select.poll()
        waiting.register(self._output, select.POLLIN)
        if not waiting.poll(max(0.0, deadline - time.monotonic()) * 1000):
            raise self._lost(f"Covey did not start there within {GREETING_TIME:g} s")

    def _await_greeting(self) -> None:
        seen, deadline = self._first_output, time.monotonic() + GREETING_TIME
        while GREETING not in seen:
            self._await_output(deadline)
            seen = seen[-len(GREETING) :] + self._read()
        self._replies.feed(seen.partition(GREETING)[2])

    def _read(self) -> bytes:
        with suppress(ValueError):  # another thread has closed it
            if content := self._output.read(1 << 20):
                return content
        raise self._lost()

    def _lost(self, problem: str | None = None) -> HostLost:
        self.close()
        if self._ssh.returncode == NOT_FOUND:
            problem = f"Covey is not there as {' or '.join(_programs())}; install it, or set COVEY_REMOTE to its path"
        return HostLost(f"{self.login}: {problem or self._said or 'the connection closed'}")

    def _reply(self) -> Any:
        while True:
            try:
                return self._replies.unpack()
            except msgpack.OutOfData:
                self._replies.feed(self._read())

    def call(self, request: str, *arguments: Any) -> Any:
        """Return what the agent's method of that name returns. Its errors are raised here, under the host's name."""
        content = memoryview(packed([request, arguments]))
        try:
            while content:
                content = content[self._input.write(content) :]
        except (OSError, ValueError):
            raise self._lost() from None
        status, value = self._reply()
        if status:
            raise (InputError if status == InputError.exit_status else CoveyError)(f"{self.login}: {value}")
        return value

    def hang_up(self) -> None:
        """Close the agent's input, which makes it exit."""
        self._input.close()

    def close(self) -> None:
        """Hang up, and wait for ssh to exit or else kill it."""
        self.hang_up()
        try:
            self._ssh.wait(CLOSING_TIME)
        except subprocess.TimeoutExpired:
            self._ssh.kill()
            self._ssh.wait()
        self._output.close()
        with suppress(ValueError), self._errors:  # it may have been closed before
            self._errors.seek(0)
            self._said = " ".join(self._errors.read()[-1000:].decode(errors="replace").split())
