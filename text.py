"""Keeps users' text as text in terminals and spreadsheets."""

import re


def printable(text: str, keep: str = "") -> str:
    """The text with each control character spelled out, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    """As in `1 row` and `1,200 rows`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def natural_key(name: str) -> tuple[tuple[str | int, ...], str]:
    """Sorts "2" before "10", in any letter case. The name itself breaks ties, as between "01" and "1"."""
    parts = re.split(r"([0-9]{1,18})", name.casefold())
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts)), name


def cell(text: str) -> str:
    """The text as a CSV cell that no spreadsheet takes for a formula."""
    try:
        float(text)
    except ValueError:
        return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
    return text


def columns(rows: list[list[str]]) -> str:
    """The rows as an aligned table of plain text."""
    rows = [[printable(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
