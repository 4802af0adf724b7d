"""Catches the slips that would give a list an extra node, since in a list any new spelling is a new name.

A name in quotes is taken as it stands.
"""

import re
import unicodedata
from collections import Counter

from ..errors import InputError
from .draft import number
from .graph import quoted
from .rows import Row

# These are more likely a comment, another separator or another format than part of a name.
_STRAY_SYNTAX = re.compile(
    r"^#|\s#(?![0-9])|^[0-9]+\s*#|^[,;]|[,;:]$|^[(\[{][^)\]}]*$|^[^(\[{]*[)\]}]$|^(<?-+>?|\.\.\.)$"
)
_WHOLE_FLOAT = re.compile(r"[0-9]+\.0+|[0-9](\.[0-9]+)?[eE]\+0[0-9]")
_MISSING = {"nan", "na", "n/a", "<na>", "null", "none", "inf", "-inf"}


def restore_whole_numbers(rows: list[Row], ends: tuple[int, int] | None) -> None:
    """Where the nodes are numbered, undo the 7.0 or 7e+00 that pandas and numpy write for 7."""
    names = {cell for row in rows for index, cell in enumerate(row.cells) if not ends or index in ends}
    whole = {name: str(int(float(name))) for name in names if _WHOLE_FLOAT.fullmatch(name) and float(name).is_integer()}
    if whole and all(name.isdecimal() or name in whole for name in names - {""}):
        for row in rows:
            row.cells = [cell if cell in row.literal else whole.get(cell, cell) for cell in row.cells]


def refuse_slips(places: dict[str, str], rows: list[Row], adjacency: bool) -> None:
    """`places` says where each name first appears."""
    literal = {cell for row in rows for cell in row.literal}
    owners = {row.cells[0] for row in rows}
    mentions = Counter(cell for row in rows for cell in row.cells)
    numbered = all(name.isdecimal() or name.lower() in _MISSING for name in places)
    seen: dict[str, str] = {}
    for name, place in places.items():
        parts = re.split(r"[\s,;|]+", name.strip("[]"))
        if adjacency and len(parts) > 1 and name not in owners and all(part in places for part in parts):
            raise InputError(
                f"{place}: {quoted(name)} looks like several neighbours; give each its own cell, or if it is one"
                " name, give it a line of its own too"
            )
        twin = seen.setdefault(_plain(name), name)
        # A slip is made once. Names such as "a" and "A" that both recur are meant to differ.
        if twin != name and min(mentions[name], mentions[twin]) == 1 and not {name, twin} <= literal:
            raise InputError(
                f"{place}: {name!a} looks like another spelling of {twin!a} ({places[twin]}); spell them alike, or"
                " put both in double quotes if they are two nodes"
            )
        if name in literal:
            continue
        if _STRAY_SYNTAX.search(name) or (len(parts) > 1 and all(number(part) is not None for part in parts)):
            raise InputError(
                f"{place}: {quoted(name)} does not look like one name; use one separator throughout and ' # ' before"
                " a comment, or put the name in double quotes"
            )
        if numbered and not name.isdecimal():
            raise InputError(f"{place}: {quoted(name)} looks like a missing value; fill it in, or put it in quotes")


def _plain(name: str) -> str:
    """The name without letter case, kinds of space and accent, or a last full stop."""
    return re.sub(r"\.0*$", "", " ".join(unicodedata.normalize("NFKC", name).casefold().split()))
