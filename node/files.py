"""Writes that leave either the whole new file or the old one."""

import errno
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import CoveyError, InputError


def check_writable(folder: Path) -> None:
    """Raise if the folder cannot be written to or, where it is yet to be made, the one that will hold it."""
    there = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not there.is_dir() or not os.access(there, os.W_OK | os.X_OK):
        problem = "is read-only for you" if there.is_dir() else "is not a folder"
        culprit = "it" if there == folder else there
        raise InputError(f"cannot write to {folder}, as {culprit} {problem}; use a folder that you can write to")


def check_destinations(*files: Path | None) -> None:
    """Raise `InputError` if one of these files could not be made. One such as /dev/stdout needs no folder."""
    for file in files:
        if file and not (file.is_char_device() or file.is_fifo() or file.is_dir()):
            check_writable(file.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, mode: int = 0o666, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, which then takes the place of `path`."""
    temporary = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        temporary.touch(mode)
        yield temporary
        if durable:
            _sync(temporary)
        temporary.replace(path)
        if durable:
            _sync(path.parent)
    except OSError as error:
        kind = InputError if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM) else CoveyError
        raise kind(f"cannot write {path}: {error.strerror or error}; what was there is unchanged") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_file(path: Path, content: str | bytes, mode: int = 0o666, durable: bool = True) -> None:
    """Replace a file atomically. Raises `CoveyError`, and leaves the old file, if that fails."""
    with replacing(path, mode, durable) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def read_file(path: Path) -> bytes:
    """Return a file's bytes. Raises `InputError`, with its path, if it cannot be read."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_piece(path: Path, offset: int, size: int) -> bytes:
    """Return up to `size` bytes from an offset, or none if there is no such file."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
    return b""


def make_folder(path: Path, mode: int = 0o777) -> None:
    """Make a folder and its parents, unless it exists. Raises `InputError` if that fails."""
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {error.filename}: {error.strerror}") from None


def check_format(path: Path, stored: object, newest: int) -> None:
    """Raise `InputError` unless a file's format number is one that this release reads."""
    if type(stored) is not int or not 1 <= stored <= newest:
        raise InputError(f"{path}: it has format {stored!r}, and this Covey reads format {newest}; upgrade Covey")


def write_json(path: Path, format: int, mode: int = 0o666, /, **content: Any) -> None:
    """Write a JSON object that begins with its format number."""
    write_file(path, json.dumps({"format": format, **content}) + "\n", mode)


def read_json(
    path: Path,
    format: int,
    key: str,
    convert: Callable[[Any], Any] = lambda entry: entry,
    problem: str = "it is damaged; put the original back",
    migrations: Mapping[int, Callable[[Any], Any]] | None = None,
) -> Any:
    """Return one entry of a file that `write_json` wrote. `convert` may refuse it with a ValueError or a TypeError.

    Each of the `migrations` takes the entry from that format to the next.
    """
    try:
        stored = json.loads(read_file(path))
        check_format(path, stored["format"], format)
        entry = stored[key]
        for older in range(stored["format"], format):
            entry = (migrations or {})[older](entry)
        return convert(entry)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path}: {problem}") from None
