"""Where a member listens, as a ZeroMQ endpoint."""

import os
import stat
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from ..errors import CoveyError
from ..topology.roster import Member
from .run_folder import RunFolder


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
        return f"tcp://{member.address}"
    _check_private(_socket_folder(run))
    return f"ipc://{_socket_file(run, member)}"


def listening_endpoint(run: RunFolder, member: Member, bind: str | None) -> str:
    if member.address is None:
        _socket_folder(run).mkdir(0o700, exist_ok=True)
    return f"tcp://{bind}" if bind and member.address else endpoint(run, member)


def remove_socket(run: RunFolder, member: Member) -> None:
    """The last daemon to leave takes the folder with it."""
    with suppress(OSError):
        _socket_file(run, member).unlink(missing_ok=True)
        _socket_folder(run).rmdir()
