"""Reads CSV, TSV and Parquet files into named columns, without yet saying what the cells mean."""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InputError
from .pool import key_of

Column = Any
"""A pyarrow array, which has no type stubs."""

SEPARATORS = ",;\t|"
HEAD_ROWS = 200
"""The rows that the separator and the header are looked for in."""
MAX_COLUMNS = 100_000
MAX_ROW_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Sheet:
    path: Path
    names: list[str]
    columns: list[Column]
    separator: str | None = None
    """None for Parquet."""
    header_end: int = 0
    """The line that the header ends on."""

    def place(self, row: int) -> str:
        """Where a row, counted from 0, stands in the file. It reads the file again, so is for errors only."""
        if self.separator is None:
            return f"row {row + 1}"
        lines = (first for first, _, _ in _records(self.path, self.separator) if first > self.header_end)
        return f"line {next(itertools.islice(lines, row, None), '?')}"


def _records(path: Path, separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, last line and cells of each row that is not blank."""
    csv.field_size_limit(max(MAX_ROW_BYTES, csv.field_size_limit()))
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(iter(lambda: file.readline(MAX_ROW_BYTES), ""), delimiter=separator)
        last = 0
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield last + 1, reader.line_num, cells
            last = reader.line_num


def _header_under(path: Path, separator: str, expected: Collection[str]) -> tuple[tuple[Any, ...], int, list[str]]:
    """How well this separator fits, and the last line and cells of the header that it gives."""
    head = [(last, cells) for _, last, cells in itertools.islice(_records(path, separator), HEAD_ROWS)]
    if not head:
        return (), 0, []
    width, agreeing = Counter(len(cells) for _, cells in reversed(head)).most_common(1)[0]
    wide = [(last, cells) for last, cells in head if 2 * sum(map(bool, map(str.strip, cells))) > width]
    wide.sort(key=lambda record: len(record[1]) != width)
    named = next((record for record in wide if any(key_of(cell) in expected for cell in record[1])), None)
    last, header = named or next((record for record in wide if len(record[1]) == width), head[0])
    return (bool(named) and width > 1, bool(named), width > 1, agreeing, width), last, header


def _without_blank_rows(table: Any) -> Any:
    blank = None
    for column in table.columns:
        empty = pc.equal(pc.utf8_trim_whitespace(column), "")
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return table
    return table.filter(pc.invert(blank))


def _ragged(path: Path, separator: str, header_end: int, width: int) -> Iterator[InputError]:
    for first, _, cells in _records(path, separator):
        if first > header_end and len(cells) != width:
            yield InputError(
                f"{path}, line {first}: has {len(cells)} cells, but the header on line {header_end} has {width}; "
                f"complete or remove the line, and put quotes round any cell that holds {separator!r}"
            )


def _read_text(path: Path, expected: Collection[str]) -> Sheet:
    headers = {separator: _header_under(path, separator, expected) for separator in SEPARATORS}
    separator = max(headers, key=lambda separator: headers[separator][0])
    _, header_end, names = headers[separator]
    if not names:
        raise InputError(f"{path}: is empty; give a header row and a row for each sample")
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path}: has {len(names)} columns, and the limit is {MAX_COLUMNS}; use an .npz file")
    places = [str(place) for place in range(len(names))]
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=MAX_ROW_BYTES, skip_rows=header_end, column_names=places
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.replace(separator, "").strip(' \t"') else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowInvalid as error:
        problem = InputError(f"{path}: cannot be read as a table with rows below its header ({error})")
        raise next(_ragged(path, separator, header_end, len(names)), problem) from None
    return Sheet(path, names, _without_blank_rows(table).columns, separator, header_end)


def _read_parquet(path: Path) -> Sheet:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            table = file.read(use_threads=False)
    except pa.ArrowException as error:
        raise InputError(f"{path}: cannot be read as Parquet ({error}); write it again") from None
    return Sheet(path, table.column_names, table.columns)


def read_sheet(path: Path, expected: Collection[str]) -> Sheet:
    """`expected` holds keys of columns, any one of which marks the header among the lines of a title."""
    if path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path)
    try:
        return _read_text(path, expected)
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text; save it as CSV UTF-8") from None
    except csv.Error as error:
        raise InputError(f"{path}: cannot be read as a table ({error}); look for a quote that is not closed") from None
