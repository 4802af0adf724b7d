"""Finds what stands above the data in an edge or adjacency list: title lines and a header row."""

import re
from dataclasses import dataclass

from ..errors import InputError
from .draft import number
from .graph import quoted
from .rows import Row

MAX_HEADING_ROWS = 8

_ENDS = [
    ("source", "target"),
    ("source", "destination"),
    ("source", "dest"),
    ("src", "dst"),
    ("src", "dest"),
    ("from", "to"),
    ("sender", "receiver"),
]
# These could well be nodes' names, so they head a list only where the nodes are numbered.
_SHORT_ENDS = [("u", "v"), ("a", "b"), ("i", "j"), ("1", "2")]
_OWNERS = {"", "name", "peer"}
_NEIGHBOURS = re.compile(r"(neighbou?rs?|peers|adjacent|adjacency)[0-9]*")
_WEIGHTS = {"weight", "weights", "w", "cost"}


@dataclass(frozen=True)
class Columns:
    """What a header says of an edge list."""

    ends: tuple[int, int]
    weight: int | None
    width: int


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    columns: Columns | None = None
    """Set if a header makes it an edge list."""
    adjacency: bool = False
    """Whether a header, colons or the file's suffix make it an adjacency list."""


def find_table(rows: list[Row], text: str, adjacency: bool) -> Table:
    """The rows below the titles and the header. `adjacency` is what the file's suffix says."""
    for index, row in enumerate(rows[:MAX_HEADING_ROWS]):
        if table := _under_header(row.cells, rows[index + 1 :]):
            _refuse_data_above(rows[: index + 1], table)
            return table
    adjacency = adjacency or any(row.colon for row in rows[:MAX_HEADING_ROWS])
    rows = rows[_count_titles(rows, adjacency) :]
    # A header may stand in a comment, as in "# source target weight".
    for comment in text.split("\n", rows[0].line - 1)[:-1] if rows and not adjacency else []:
        words = re.findall(r"[^\s,;#]+", comment)
        terse = len(words) == 2 or (len(words) == 3 and _word(words[2]) in _WEIGHTS)
        if comment.startswith("#") and terse and (table := _under_header(words, rows)):
            return table
    return Table(rows, adjacency=adjacency)


def _word(cell: str) -> str:
    """A column's name without its trimmings: "Source Node ID" is "source"."""
    return re.sub(r"[\W_]|node|id$", "", cell.lower())


def _numbered(rows: list[Row]) -> bool:
    return bool(rows) and all(number(row.cells[0]) is not None for row in rows)


def _under_header(cells: list[str], rows: list[Row]) -> Table | None:
    if len(cells) < 2 or any(number(cell) is not None for cell in cells):
        return None
    words = [_word(cell) for cell in cells]
    if words[0] in _OWNERS and all(_NEIGHBOURS.fullmatch(word) for word in words[1:]):
        return Table(rows, adjacency=True)
    weight = next((index for index, word in enumerate(words) if word in _WEIGHTS), None)
    for one, other in _ENDS + (_SHORT_ENDS if (len(words) == 2 or weight) and _numbered(rows) else []):
        if one in words and other in words and (len(words) == 2 or _fits(cells, rows)):
            return Table(rows, Columns((words.index(one), words.index(other)), weight, len(cells)))
    if weight == 2 and len(cells) == 3 and any(len(row.cells) == 3 and number(row.cells[2]) for row in rows[:1]):
        return Table(rows, Columns((0, 1), weight, 3))
    return None


def _fits(header: list[str], rows: list[Row]) -> bool:
    """False for a title that happens to hold a header's words, such as "Links from site to site"."""
    return _word(header[0]) in dict(_ENDS) or any(len(row.cells) >= len(header) - 1 for row in rows)


def _refuse_data_above(heading: list[Row], table: Table) -> None:
    """Whatever stands above the header is dropped as a title, so none of it may be about a node."""
    ends = table.columns.ends if table.columns else (0, 1)
    names = {row.cells[end] for row in table.rows for end in ends if end < len(row.cells)} - {""}
    *titles, header = heading
    for row in titles:
        if names.intersection(row.cells[:2]):
            raise InputError(f"{row.place}: it names a node above the header on {header.place}; put the header first")
    if shared := names.intersection(header.cells):
        raise InputError(
            f"{header.place}: it reads as a header, but {quoted(min(shared))} is also a node below;"
            " keep one header, in words that name no node, such as 'src,dst'"
        )


def _count_titles(rows: list[Row], adjacency: bool) -> int:
    """How many rows at the top cannot be part of the graph, in a list with no known header."""
    for count in range(1, min(len(rows), MAX_HEADING_ROWS)):
        titles, body = rows[:count], rows[count:]
        # Of rows with two cells, one may be a header, but more are a part of the graph that is cut off.
        if number(titles[-1].cells[0]) is not None or sum(len(row.cells) == 2 for row in titles) > 1:
            break
        numbered = _numbered(body)
        if numbered:
            found = all(_is_words(row, adjacency) for row in titles)
        elif body[0].colon:
            found = not any(row.colon for row in titles)
        else:
            apart = body[0].line > titles[-1].line + 1
            found = not adjacency and all(_is_phrase(row, apart) for row in titles)
        if not found:
            continue
        names = {cell for row in body for cell in row.cells}
        if any(names.intersection(row.cells[:2]) for row in titles):
            break
        for row in titles:
            if shared := names.intersection(row.cells):
                raise InputError(
                    f"{row.place}: it reads as a title, but names the node {quoted(min(shared))}; start it with #,"
                    " or write each line as 'node: neighbours'"
                )
        if numbered and not adjacency and {len(row.cells) for row in body} == {len(titles[-1].cells)} - {2}:
            raise InputError(
                f"{titles[-1].place}: these columns are unknown; head them 'source,target,weight' or"
                " 'node,neighbours', or start a title with #"
            )
        return count
    return 0


def _is_words(row: Row, adjacency: bool) -> bool:
    """Whether a row above numbered nodes is neither an edge with a weight nor a node without neighbours."""
    if len(row.cells) == 1:
        return not adjacency or " " in row.cells[0]
    return len(row.cells) != 3 or number(row.cells[2]) is None or not all(map(str.isalpha, row.cells[:2]))


def _is_phrase(row: Row, apart: bool) -> bool:
    """Whether a row above named nodes is several words that make no edge."""
    if len(row.cells) == 1:
        return " " in row.cells[0]
    return apart and len(row.cells) > 2 and (len(row.cells) > 3 or number(row.cells[2]) is None)
