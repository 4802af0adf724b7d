"""Gets at published data sets: downloads, archives, pickles of arrays, and a cache of what was parsed."""

import contextlib
import hashlib
import io
import pickle
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import urlsplit

import numpy as np

from ....errors import InputError
from ...common.cache import cache_folder
from ..pool import Array

CACHE_FORMAT = 1
"""Raise this when a reader changes what it gives."""
MAX_MEMBER_BYTES = 4 * 2**30

Members = Iterator[tuple[str, bytes]]


def download(name: str, checksums: dict[str, str]) -> Path:
    """The folder that holds these URLs' files, each fetched once and checked."""
    import pooch

    folder = cache_folder() / "downloads" / name
    for url, checksum in checksums.items():
        try:
            pooch.retrieve(url, checksum, PurePosixPath(urlsplit(url).path).name, folder)
        except (OSError, ValueError) as error:
            reason = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise InputError(
                f"cannot download {url} ({reason}); fetch it yourself and use --data {name}:PATH"
            ) from None
    return folder


def _files_in(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def _matches(name: str, pattern: str) -> bool:
    litter = PurePosixPath(name).name.startswith(".")  # such as the `._` twins in archives made on macOS
    return not litter and re.search(f"(^|/)({pattern})$", name, re.IGNORECASE) is not None


def _within_limit(name: str, size: int) -> str:
    if size > MAX_MEMBER_BYTES:
        raise ValueError(f"{name} unpacks to more than {MAX_MEMBER_BYTES >> 30} GiB")
    return name


def _zip_members(file: Path | IO[bytes], pattern: str, outer: bool) -> Members:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if _matches(entry.filename, pattern):
                yield _within_limit(entry.filename, entry.file_size), archive.read(entry)
            elif outer and _matches(entry.filename, r".*\.zip"):
                _within_limit(entry.filename, entry.file_size)
                with archive.open(entry) as packed, tempfile.TemporaryFile() as inner:
                    shutil.copyfileobj(packed, inner)
                    yield from _zip_members(inner, pattern, outer=False)


def _archive_members(file: Path, pattern: str) -> Members:
    if zipfile.is_zipfile(file):
        yield from _zip_members(file, pattern, outer=True)
        return
    with tarfile.open(file) as archive:
        for entry in archive:
            if entry.isfile() and _matches(entry.name, pattern) and (content := archive.extractfile(entry)):
                yield _within_limit(entry.name, entry.size), content.read()


def members(path: Path, pattern: str) -> Members:
    """The name and content of each file whose path ends in the pattern, in a folder, tar, zip or zip within a zip."""
    files = _files_in(path)
    if loose := [file for file in files if _matches(file.as_posix(), pattern)]:
        yield from ((file.as_posix(), file.read_bytes()) for file in loose)
        return
    for file in files:
        if file == path or _matches(file.name, r".*\.(zip|tgz|tar(\.\w+)?)"):
            yield from _archive_members(file, pattern)


def cached(name: str, path: Path, parse: Callable[[Path], dict[str, Array]]) -> dict[str, Array]:
    """What `parse` gives, kept for as long as the files under `path` keep their sizes and times."""
    identity = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in _files_in(path.resolve())]
    key = hashlib.blake2b(ascii([CACHE_FORMAT, identity]).encode(), digest_size=12).hexdigest()
    entry = cache_folder() / "parsed" / f"{name}-{key}.npz"
    with (
        contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
        entry.open("rb") as file,
        np.load(file, allow_pickle=False) as stored,
    ):
        return dict(stored)
    arrays = parse(path)
    with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            np.savez(Path(scratch, entry.name), **arrays)  # type: ignore[arg-type]
            Path(scratch, entry.name).replace(entry)
    return arrays


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.replace("numpy._core", "numpy.core"), name:
            case ("numpy", "ndarray" | "dtype") | ("_codecs", "encode"):
                return super().find_class(module, name)
            case "numpy.core.multiarray", "_reconstruct":
                return np.empty(0).__reduce__()[0]
            case "numpy.core.numeric", "_frombuffer":  # in protocol 5, which is the default from Python 3.14
                return np.empty(1).__reduce_ex__(5)[0]
            case "numpy.core.multiarray", "scalar":
                return np.float64().__reduce__()[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only NumPy arrays are let in")


def unpickle_arrays(content: bytes) -> Any:
    """Plain containers and NumPy arrays from a pickle, also one of Python 2. Anything else is refused."""
    return _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
