"""From a file to its lines of text: gzip, the character encoding, and the limits on both."""

import gzip
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Self, cast

from ..errors import InputError

ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be")
"""With more candidates, a few accents in a Western file would pass for some other script."""
BLOCK_BYTES = 2**16
MAX_ROW_MIB = 16
MAX_ROW_BYTES = MAX_ROW_MIB << 20
MAX_PACKING_RATIO = 200
ANY_RATIO_BYTES = 64 << 20
"""A packed file may unpack to this much, however small it is."""

NOT_TEXT = "is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8"
ROW_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_MIB} MiB"


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def format_suffix(path: Path) -> str:
    """The suffix that tells the format, in lower case: `.csv` for `Visits.CSV.gz`."""
    return Path(path.stem if is_gzip(path) else path.name).suffix.lower()


def check_packing(packed: int, unpacked: int) -> None:
    """Refuse a decompression bomb."""
    if unpacked > max(ANY_RATIO_BYTES, MAX_PACKING_RATIO * packed):
        raise InputError(
            f"unpacks to over {ANY_RATIO_BYTES >> 20} MiB and over {MAX_PACKING_RATIO} times its size, which is the "
            "limit for a packed file; if it is sound, save it as plain text"
        )


def _unpacking(path: Path, file: IO[bytes]) -> IO[bytes]:
    return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip(path) else file


def read_blocks(path: Path) -> Iterator[bytes]:
    """Yield the file's bytes, unpacked if it is gzip. Fails on a damaged archive or a bomb."""
    with path.open("rb") as packed, _unpacking(path, packed) as file:
        try:
            while block := file.read(BLOCK_BYTES):
                if file is not packed:
                    check_packing(packed.tell(), file.tell())
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"cannot be unpacked as gzip ({error}); copy or pack it again") from None


def _encoding_of(blocks: Iterator[bytes]) -> str:
    import chardet

    # The only accent may be far down, and the ASCII above it tells nothing.
    sample = next(blocks, b"")
    if sample.isascii():
        sample = next((block for block in blocks if not block.isascii()), sample)
    sample += b"" if sample.isascii() else next(blocks, b"")
    # Without the line ends, an accent in the last byte would pass for UTF-8 that was cut short.
    found = chardet.detect(sample + b"\n\n", include_encodings=ENCODINGS, no_match_encoding=None, compat_names=False)
    if not found["encoding"]:
        raise InputError(NOT_TEXT)
    return found["encoding"]


def decode(data: bytes) -> str:
    """Return the text of a whole file, with `\\n` for every line end. Fails if it is not text."""
    blocks = (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
    try:
        return io.TextIOWrapper(io.BytesIO(data), _encoding_of(blocks)).read()
    except UnicodeError:
        raise InputError(NOT_TEXT) from None


@dataclass(frozen=True)
class TextFile:
    """A file that may be too large to hold as text."""

    path: Path
    encoding: str
    size: int
    """In bytes, once unpacked."""

    @classmethod
    def open(cls, path: Path) -> Self:
        """Fails if it is not text, or on a bomb or an endless line, before any of it is held in memory."""
        size = unbroken = 0
        for count, block in enumerate(read_blocks(path)):
            size += len(block)
            unbroken = 0 if b"\n" in block or b"\r" in block else unbroken + len(block)
            if unbroken > MAX_ROW_BYTES:
                lines = sum(block.count(b"\n") for block in islice(read_blocks(path), count))
                raise InputError(f"line {lines + 1}: {ROW_TOO_LONG}")
        return cls(path, _encoding_of(read_blocks(path)), size)

    def lines(self) -> Iterator[str]:
        """Yield each line with its line end. Fails on one that is too long or not in the file's encoding."""
        with self.path.open("rb") as packed:
            text = io.TextIOWrapper(_unpacking(self.path, packed), self.encoding, newline="")
            number = 0
            try:
                for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""), 1):
                    if len(line) > MAX_ROW_BYTES:
                        raise InputError(f"line {number}: {ROW_TOO_LONG}")
                    yield line
            except UnicodeError:
                raise InputError(f"from line {number + 1} on, it {NOT_TEXT}") from None
            finally:
                text.close()
