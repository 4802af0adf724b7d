"""Reads the sheets of an Excel workbook as the rows that Excel would save as CSV."""

import datetime
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError
from .decoding import check_packing
from .delimited import Record

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_ROWS = 2**20
"""Excel's own limit."""

# openpyxl has no error of its own for a damaged file. XML's parse error is a SyntaxError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError, RuntimeError)


@contextmanager
def worksheets(path: Path, decimal: str = ".") -> Iterator[dict[str, Iterator[Record]]]:
    """Give the rows of each visible sheet by its name, to be read within the block. Fails on a damaged file."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it passes over
            with zipfile.ZipFile(file) as archive:
                check_packing(path.stat().st_size, sum(entry.file_size for entry in archive.infolist()))
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
                visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                yield {sheet.title: _records(sheet, decimal) for sheet in visible}
    except _DAMAGE as error:
        raise InputError(f"cannot be read as an Excel workbook ({error}); save it again, without a password") from None


def _records(sheet: Any, decimal: str) -> Iterator[Record]:
    """A row ends at its last cell that holds anything."""
    sheet.reset_dimensions()  # some programs state too few rows, and the rest would be lost
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > MAX_ROWS:
            raise InputError(f"has a row past Excel's limit of {MAX_ROWS:,}; save it as CSV")
        cells = ["" if cell.value is None else _text(cell, decimal) for cell in row]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield Record(number, cells, number)


def _text(cell: Any, decimal: str) -> str:
    value = cell.value
    if type(value) in (int, float):
        text = f"{100 * value:.15g}%" if cell.number_format.endswith("%") else str(value)
        return text.replace(".", decimal)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
