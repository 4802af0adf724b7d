"""A node's log: one JSON object a line, flushed as it is written."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ...errors import CoveyError

FORMAT = 2

Event = dict[str, Any]


class EventLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("ab+", buffering=0)
        if self._file.tell():
            self._file.seek(-1, 2)
            if self._file.read(1) != b"\n":
                self._file.write(b"\n")  # ends a line that a crash cut short

    def write(self, event: str, **fields: Any) -> None:
        """A number that is not finite is written as null."""
        line = msgspec.json.encode({"event": event, "time": time.time(), **fields}, enc_hook=float) + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise CoveyError(f"cannot write {self._path}: {error.strerror}") from None


class EventReader:
    """Reads a log that may still be growing. Each call of `new` goes on where the last ended."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def new(self) -> Iterator[Event]:
        if not self._path.exists() or self._path.stat().st_size == self._offset:
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                try:
                    yield msgspec.json.decode(line, type=Event)
                except msgspec.DecodeError:
                    continue  # cut short by a crash
