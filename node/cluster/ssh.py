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
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgpack

from ...errors import CoveyError, InputError

GREETING = b"\ncovey agent\n"
"""Whatever a login script prints comes before this."""
GREETING_TIME = 120.0
CLOSING_TIME = 5.0
NOT_FOUND = 127
MAX_PIECE = 1 << 20
"""Of a log or a model, in one answer."""

_NO_SESSION_EXTRAS = ["-T", "-a", "-x", "-oClearAllForwardings=yes", "-oRemoteCommand=none"]
_OPTIONS = [*_NO_SESSION_EXTRAS, "-oConnectTimeout=10", "-oServerAliveInterval=5", "-oServerAliveCountMax=4"]
_FIND_AND_RUN = f'for c do command -v "$c" >/dev/null && exec "$c" agent; done; exit {NOT_FOUND}'


class HostLost(CoveyError):
    """The connection failed. It says nothing of the daemons there."""


def _client() -> list[str]:
    try:
        return shlex.split(os.environ.get("COVEY_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise InputError(f"COVEY_SSH: {error}; write it as a shell command, such as `ssh -F FILE`") from None


def real_host(login: str) -> str | None:
    """The host that the user's SSH config makes of a login, which may be an alias."""
    with suppress(OSError):
        found = subprocess.run([*_client(), "-G", "--", login], stdin=subprocess.DEVNULL, capture_output=True)
        for line in os.fsdecode(found.stdout).splitlines():
            if line.startswith("hostname "):
                return line.removeprefix("hostname ")
    return None


def _programs() -> list[str]:
    """Where to look for Covey. A login with no terminal seldom has a virtual environment on its PATH."""
    if chosen := os.environ.get("COVEY_REMOTE"):
        return [re.sub("^~/", "./", chosen)]  # the command starts in the home folder
    own = Path(sys.executable).with_name("covey")
    in_home = [f"./{own.relative_to(Path.home())}"] if own.is_relative_to(Path.home()) else []
    return [str(own), *in_home, "covey", ".local/bin/covey"]


def packed(value: Any) -> bytes:
    content: bytes = msgpack.packb(value, unicode_errors="surrogateescape")
    return content


def unpacker() -> Any:
    return msgpack.Unpacker(max_buffer_size=1 << 30, max_array_len=1 << 16, unicode_errors="surrogateescape")


class Connection:
    """With `prompts`, ssh may ask for a password or about a new host key."""

    def __init__(self, login: str, prompts: bool = False) -> None:
        self.login, self._replies = login, unpacker()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        remote = shlex.join(["sh", "-c", _FIND_AND_RUN, "sh", *_programs()])
        command = [*_client(), *_OPTIONS, *([] if prompts else ["-oBatchMode=yes"]), "--", login, remote]
        try:
            pipe = subprocess.PIPE
            self._ssh = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=self._errors)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}; install OpenSSH's client") from None
        assert self._ssh.stdin and self._ssh.stdout
        self._input, self._output = self._ssh.stdin, self._ssh.stdout
        self._await_greeting()
        if (theirs := self._reply()) != (ours := version("covey")):
            self.close()
            raise InputError(f"{login}: it has Covey {theirs}, and this machine {ours}; install the same on both")

    def _await_greeting(self) -> None:
        seen, deadline, waiting = b"", time.monotonic() + GREETING_TIME, select.poll()
        waiting.register(self._output, select.POLLIN)
        while GREETING not in seen:
            if not waiting.poll(max(0.0, deadline - time.monotonic()) * 1000):
                raise self._lost(f"Covey did not start there within {GREETING_TIME:g} s")
            seen = seen[-len(GREETING) :] + self._read()
        self._replies.feed(seen.partition(GREETING)[2])

    def _read(self) -> bytes:
        with suppress(ValueError):  # another thread has closed it
            if content := self._output.read(1 << 20):
                return content
        raise self._lost()

    def _lost(self, problem: str | None = None) -> HostLost:
        self.close()
        self._errors.seek(0)
        said = " ".join(self._errors.read()[-1000:].decode(errors="replace").split())
        if self._ssh.returncode == NOT_FOUND:
            problem = f"Covey is not there as {' or '.join(_programs())}; install it, or set COVEY_REMOTE to its path"
        return HostLost(f"{self.login}: {problem or said or 'the connection closed'}")

    def _reply(self) -> Any:
        while True:
            try:
                return self._replies.unpack()
            except msgpack.OutOfData:
                self._replies.feed(self._read())

    def call(self, request: str, *arguments: Any) -> Any:
        """What the agent's method of that name returns. Its errors are raised here, under the host's name."""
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
        self._input.close()

    def close(self) -> None:
        self.hang_up()
        try:
            self._ssh.wait(CLOSING_TIME)
        except subprocess.TimeoutExpired:
            self._ssh.kill()
            self._ssh.wait()
        self._output.close()
