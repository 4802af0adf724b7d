"""Finds what stands above the data in an edge or adjacency list: titles, a header, or counts."""

import re
from dataclasses import dataclass

from ..errors import InputError
from ..tabular.delimited import Record, as_number
from .graph import quoted

MAX_TITLES = 8

_SOURCES, _TARGETS = {"source", "src", "from", "sender"}, {"target", "destination", "dest", "dst", "to", "receiver"}
_WEIGHTS = {"weight", "weights", "w", "cost"}
_UNNAMED = (["V1", "V2"], ["", "V1", "V2"], ["X1", "X2"], ["", "X1", "X2"], ["", "0", "1"])
"""What R and pandas call two columns that have no names."""
_NEIGHBOURS = re.compile(r"(neighbou?rs?|peers|adjacent|adjacency)[0-9]*")


@dataclass(frozen=True)
class Columns:
    ends: tuple[int, int] | None
    """None for an adjacency list."""
    weight: int | None = None
    width: int = 0

    def names_in(self, row: Record) -> list[str]:
        """Return a row's node and then its neighbours. Fails if the row does not fit the columns."""
        if self.ends is None:
            return [row.cells[0], *filter(None, row.cells[1:])]
        if not max(self.ends) < len(row.cells) <= self.width:
            fault = f"has at most {self.width} values" if len(row.cells) > self.width else "needs two names"
            raise InputError(f"line {row.line}: an edge {fault}; use one separator, and quote a name that holds it")
        return [row.cells[end] for end in self.ends]

    def weight_in(self, row: Record) -> str | None:
        return row.cells[self.weight] if self.weight is not None and self.weight < len(row.cells) else None


ADJACENCY = Columns(None)


def split_header(
    rows: list[Record], text: str, is_adjacency: bool, notices: list[str]
) -> tuple[list[Record], Columns | None]:
    """Return the rows of the graph and what a header says of them. Each other row gets a notice."""
    columns, count = None, 0
    for index, row in enumerate(rows[:MAX_TITLES]):
        if columns := _columns(row.cells, rows[index + 1 :]):
            titles, above, rows = rows[:index], rows[: index + 1], rows[index + 1 :]
            names = {name for row in rows for name in columns.names_in(row)}
            if early := next((row for row in above if row.cells[0] and names.intersection(row.cells[:2])), None):
                raise InputError(f"line {early.line}: it names a node, so cannot be the header or stand above it")
            break
    else:
        while count < min(MAX_TITLES, len(rows) - 1) and _is_title(rows[count], rows[count + 1 :], is_adjacency):
            count += 1
        titles, rows = rows[:count], rows[count:]
        for comment in text.split("\n", rows[0].line - 1)[:-1] if rows else []:  # as in "# source target weight"
            words = re.findall(r"[^\s,;|#]+", comment)
            if comment.startswith("#") and (len(words) == 2 or (len(words) == 3 and _word(words[2]) in _WEIGHTS)):
                columns = columns or _columns(words, rows)
    notices += [f"passed over line {row.line} as a title: {quoted(' '.join(row.cells))}" for row in titles]
    if not columns and len(rows) > 1 and _is_counts(rows[0], rows[1:]):
        notices.append(f"line {rows[0].line} gives counts, and is no edge: {quoted(' '.join(rows[0].cells))}")
        rows = rows[1:]
    return rows, columns


def _word(cell: str) -> str:
    """A column's name without its trimmings: "Source Node ID" is "source"."""
    return re.sub(r"[\W_]|node|id$", "", cell.lower())


def _columns(cells: list[str], below: list[Record]) -> Columns | None:
    """What a row says of the columns, if it is a header."""
    words = [_word(cell) for cell in cells]
    if cells in _UNNAMED and below and not any(re.fullmatch(r"[VX]\d+", cell) for row in below for cell in row.cells):
        has_row_numbers = not cells[0] or all(row.cells[:-2] == [str(n)] for n, row in enumerate(below, 1))
        return Columns((1, 2), None, 3) if has_row_numbers else Columns((0, 1), None, 2)
    if len(cells) < 2 or any(as_number(cell) is not None for cell in cells):
        return None
    if words[0] in ("", "name", "peer") and all(map(_NEIGHBOURS.fullmatch, words[1:])):
        return ADJACENCY
    source, target, weight = (
        next((place for place, word in enumerate(words) if word in known), None)
        for known in (_SOURCES, _TARGETS, _WEIGHTS)
    )
    # A title such as "Links from site to site" has more words than any row has cells.
    if source is not None and target is not None:
        fits = min(source, target) == 0 or any(len(row.cells) >= len(cells) - 1 for row in below)
        return Columns((source, target), weight, len(cells)) if fits else None
    weighted = any(len(row.cells) == 3 and as_number(row.cells[2]) is not None for row in below[:1])
    return Columns((0, 1), 2, 3) if weight == 2 and len(cells) == 3 and weighted else None


def _is_title(row: Record, below: list[Record], is_adjacency: bool) -> bool:
    """Whether a row names no node, and is a phrase or stands above numbered nodes."""
    starts, has_columns = {*row.cells[:2]}, len(row.cells) > 2 and not is_adjacency
    if as_number(row.cells[0]) is not None or any(starts.intersection(other.cells) for other in below):
        return False
    words = [other for other in below if as_number(other.cells[0]) is None]
    if has_columns and below[0].line == row.line + 1 and {len(other.cells) for other in below} == {len(row.cells)}:
        return False  # a header in unknown words, whose columns may be in any order
    above_numbers = len(words) < min(MAX_TITLES, len(below)) and words == below[: len(words)]
    is_apart = below[0].line > row.line + 1 and len(row.cells) > 2 and as_number(row.cells[2]) is None
    is_phrase = (len(row.cells) == 1 and " " in row.cells[0]) or is_apart
    return above_numbers or (is_phrase and all(map(set(row.cells).isdisjoint, (other.cells for other in below))))


def _is_counts(first: Record, below: list[Record]) -> bool:
    """Whether a row gives the number of nodes, or of nodes and edges. Fails if it may be an edge, or is untrue."""
    # Matrix Market gives the number of nodes twice.
    if not re.fullmatch(r"(\d{1,9})( \1)?( \d{1,9})?", " ".join(first.cells)):
        return False
    counts, edges = [*map(int, first.cells)], {frozenset(row.cells[:2]) for row in below}
    nodes, named = set().union(*edges), {cell for row in below for cell in row.cells}
    if len(counts) == 1:
        if any(len(row.cells) == 1 for row in below) and first.cells[0] in named:
            return False  # a node of an adjacency list that lists no neighbour
        agrees, may_be_data = counts[0] in (len(nodes), len(named), len(edges), len(below)), first.cells[0] in named
        is_certain = agrees
    else:
        agrees = {counts[0], counts[-1]} in ({len(nodes), len(edges)}, {len(nodes), len(below)})
        # As an edge, counts would add a node beyond the numbering of the others.
        beyond = nodes - {"0"} == {str(n) for n in range(1, len(nodes - {"0"}) + 1)} and max(counts) > len(nodes) + 1
        changes_nothing = counts[0] == counts[1] or frozenset(first.cells) in edges
        is_certain = beyond or changes_nothing or nodes.isdisjoint(first.cells)
        may_be_data = not (counts[0] == len(nodes) and agrees) and not (beyond and counts[0] >= len(nodes) > 2)
    if agrees and is_certain:
        return True
    if may_be_data:
        return False
    raise InputError(
        f"line {first.line}: it may give counts, and the lines below it have {len(nodes)} nodes and {len(edges)} "
        "edges; if so, start it with #, and if it is an edge, put the header 'source target' above it"
    )
