"""The user's OpenSSH client and its config."""

import os
import shlex
import subprocess
from contextlib import suppress

from ....errors import InputError


def client_command() -> list[str]:
    """Return the command that runs the client: `COVEY_SSH`, or else `ssh`."""
    try:
        return shlex.split(os.environ.get("COVEY_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise InputError(f"COVEY_SSH: {error}; write it as a shell command, such as `ssh -F FILE`") from None


def settings_for(login: str) -> dict[str, str]:
    """Return the client's settings for a login, by keyword in lower case. They are empty if there is no client."""
    with suppress(OSError):
        shown = subprocess.run([*client_command(), "-G", "--", login], stdin=subprocess.DEVNULL, capture_output=True)
        return dict(line.partition(" ")[::2] for line in os.fsdecode(shown.stdout).splitlines())
    return {}


def real_host(login: str) -> str | None:
    """Return the host name behind a login, which may be an alias in the user's SSH config."""
    return settings_for(login).get("hostname")
