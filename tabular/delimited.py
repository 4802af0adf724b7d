"""Cuts lines of text into cells, and finds the separator."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ..errors import InputError
from .decoding import MAX_ROW_BYTES, ROW_TOO_LONG

MARKS = "\t;|,"
"""Of two that fit alike the earlier is the separator, as it is less likely to be part of a cell."""
SPACES = " "
"""As a separator, any run of spaces and tabs."""
HEAD_ROWS = 200
"""The rows that the separator and the header are looked for in."""
HEAD_LINES = 100_000
"""The lines that those rows are looked for in, as any number of them may be blank."""
MAX_COLUMNS = 100_000

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?|\d*[.,]\d+)([eE][-+]?\d+)?\s*")
_CELLS_COMPARED = 50


class Record(NamedTuple):
    """A row that is not blank."""

    line: int
    cells: list[str]
    last_line: int
    """It differs from `line` if a quoted cell holds a line break."""


def as_number(cell: str) -> float | None:
    """Return the value of a plain number with a decimal point or comma, and None for other text."""
    return float(cell.replace(",", ".")) if len(cell) < 100 and _NUMBER.fullmatch(cell) else None


def records(lines: Iterable[str], separator: str, skip_spaces: bool = False) -> Iterator[Record]:
    """Yield the rows that are not blank. Fails on one past the size limit. `skip_spaces` allows `a, "b"`."""
    last = size = 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_ROW_BYTES:
                raise InputError(f"line {last + 1}: {ROW_TOO_LONG}; look for a quote that is not closed")
            yield line.strip().replace("\t", " ") + "\n" if separator == SPACES else line

    csv.field_size_limit(max(2 * MAX_ROW_BYTES, csv.field_size_limit()))
    reader = csv.reader(measured(), delimiter=separator, skipinitialspace=skip_spaces or separator == SPACES)
    for cells in reader:
        if any(map(str.strip, cells)):
            yield Record(last + 1, cells, reader.line_num)
        last, size = reader.line_num, 0


def first_records(rows: Iterable[Record]) -> list[Record]:
    """Return the first `HEAD_ROWS` rows, or fewer if they are very large."""
    head, size = [], 0
    for row in islice(rows, HEAD_ROWS):
        head.append(row)
        size += len(row.cells) + sum(map(len, row.cells))
        if size > (MAX_ROW_BYTES if len(head) < 10 else 2**19):
            break
    return head


def usual_width(rows: Sequence[Record]) -> int:
    """Return the commonest number of cells. A tie goes to the lower rows, since titles stand above."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0] if rows else 0


class _Cut:
    """The first rows of a file under one separator."""

    def __init__(self, lines: Iterable[str], separator: str, is_header: Callable[[list[str]], bool]) -> None:
        self.separator = separator
        rows: list[Record] = []
        with suppress(InputError):  # a quote that only this separator leaves open; a true fault comes up again
            rows = first_records(records(islice(lines, HEAD_LINES), separator))
        split = [row for row in rows if len(row.cells) > 1]
        self.width = usual_width(split if 2 * len(split) >= len(rows) else rows)
        usual = [row.cells for row in rows if len(row.cells) == self.width]
        self.agreeing = len(usual) / max(1, len(rows))
        self.has_header = any(is_header(row.cells) for row in rows if 2 * len(row.cells) > self.width)
        self.cells = [cell for cells in usual for cell in cells[:_CELLS_COMPARED]]

    def fit(self) -> tuple[bool, bool, bool, float]:
        """Rows of one width speak for a separator, and so do cells that are numbers or hold no other mark."""
        votes = [1 if as_number(cell) is not None else -any(mark in cell for mark in MARKS) for cell in self.cells]
        score = self.agreeing + sum(votes) / max(1, 2 * len(votes))
        return self.has_header and self.width > 1, self.has_header, self.width > 1, score


def _spaces_separate(spaced: _Cut, marked: _Cut) -> bool:
    """Names and dates hold spaces too, so spaces win only over a mark that cannot be the separator."""
    if spaced.width < 2 or (marked.has_header and (marked.width == 1 or not spaced.has_header)):
        return False
    if marked.width == 1:
        return True
    if spaced.agreeing < marked.agreeing:
        return False
    if marked.separator == "\t":  # columns that were aligned with both
        joined = any(sum(as_number(word) is not None for word in cell.split()) > 1 for cell in marked.cells)
        return joined and spaced.width > marked.width and not marked.has_header
    with_mark = (cell for cell in spaced.cells if marked.separator in cell)
    return spaced.width > 2 and all(as_number(cell) is not None for cell in with_mark)  # decimal commas


def find_separator(
    lines: Callable[[], Iterable[str]], is_header: Callable[[list[str]], bool] = lambda cells: False
) -> str:
    """Return one of `MARKS`, or `SPACES`. `lines` starts at the top each time that it is called."""
    marked = max((_Cut(lines(), mark, is_header) for mark in MARKS), key=_Cut.fit)
    if _spaces_separate(_Cut(lines(), SPACES, is_header), marked):
        return SPACES
    return marked.separator if marked.width > 1 else ","
