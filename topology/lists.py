"""Reads edge lists and adjacency lists, and tells one from the other.

"0 1 2" is an edge of weight 2 in one and a node with two neighbours in the other. A header, colons or the suffix
settle it. Failing those, a reading is taken only if the rows as a whole bear it out.
"""

from ..errors import InputError
from .draft import Draft, number
from .graph import Graph, quoted
from .headings import Columns, find_table
from .rows import Row, read_rows
from .spelling import refuse_slips, restore_whole_numbers

ADJACENCY_SUFFIXES = (".adjlist", ".adj")
EDGE_SUFFIXES = (".edgelist", ".edges")

_PLAIN_COLUMNS = Columns(ends=(0, 1), weight=2, width=3)
_SETTLE = "put the header 'source target weight' or 'node neighbours' above the rows, with their separator"


def read_list(text: str, suffix: str) -> Graph:
    table = find_table(read_rows(text), text, suffix in ADJACENCY_SUFFIXES)
    rows, columns = table.rows, table.columns
    if not columns:
        _refuse_matrix(rows)
        if not table.adjacency and (suffix in EDGE_SUFFIXES or not _is_adjacency(rows)):
            columns = _PLAIN_COLUMNS
    restore_whole_numbers(rows, columns.ends if columns else None)
    draft = Draft()
    if columns:
        _add_edges(draft, rows, columns)
    else:
        _add_neighbours(draft, rows)
    refuse_slips(draft.places, rows, adjacency=not columns)
    first_alone = rows and not table.columns and not any(rows[0].cells[0] in row.cells for row in rows[1:])
    return draft.finish(f", or start {rows[0].place} with # if it is a title or header" if first_alone else "")


def _add_edges(draft: Draft, rows: list[Row], columns: Columns) -> None:
    for row in rows:
        cells, place = row.cells, row.place
        if len(cells) > columns.width:
            raise InputError(
                f"{place}: it has {len(cells)} values, but an edge here has at most {columns.width};"
                " put quotes round a name that holds the separator, or name every column in a header"
            )
        if len(cells) <= max(columns.ends):
            raise InputError(f"{place}: an edge needs two names; add the other, with the other lines' separator")
        one, other = cells[columns.ends[0]], cells[columns.ends[1]]
        weight = cells[columns.weight] if columns.weight is not None and columns.weight < len(cells) else row.weight
        draft.add_node(one, place)
        draft.add_node(other, place)
        draft.add_edge(one, other, place, weight)


def _add_neighbours(draft: Draft, rows: list[Row]) -> None:
    colons, owners = any(row.colon for row in rows), set()
    for row in rows:
        owner, *others = row.cells
        if colons and others and not row.colon:
            raise InputError(f"{row.place}: it lacks the colon of the other lines; write it as 'node: neighbours'")
        if colons and owner in owners:
            raise InputError(
                f"{row.place}: {quoted(owner)} has a line already; give each node one, or put quotes round names"
                " that hold a colon"
            )
        owners.add(owner)
        draft.add_node(owner, row.place)
        for other in filter(None, others):
            draft.add_node(other, row.place)
            draft.add_edge(owner, other, row.place)


def _is_adjacency(rows: list[Row]) -> bool:
    """Which kind of list the rows' shape shows. Stops if it shows neither."""
    odd = [row for row in rows if len(row.cells) != 2]
    if not odd:
        return False  # both readings give the same graph
    lists = {row.cells[0]: set(row.cells[1:]) for row in rows}
    # In an adjacency list no node has two lines, and no line has a name twice.
    possible = len(lists) == len(rows) and all(len(set(row.cells)) == len(row.cells) for row in rows)
    complete = possible and all(others <= lists.keys() for others in lists.values())
    if complete and all(owner in lists[other] for owner, others in lists.items() for other in others):
        return True

    misfit = next((row for row in odd if len(row.cells) != 3 or number(row.cells[2]) is None), None)
    if misfit is None:
        if not possible or _thirds_are_no_names(rows):
            return False
        raise InputError(f"{odd[0].place}: {quoted(odd[0].cells[2])} may be a weight or a neighbour; {_SETTLE}")
    if complete and any(len(row.cells) > 2 for row in odd):
        return True
    if len(misfit.cells) == 1:
        raise InputError(
            f"{misfit.place}: {quoted(misfit.cells[0])} stands alone; add the edge's other name with the other lines'"
            " separator, start a title with #, or head an adjacency list with 'node neighbours'"
        )
    raise InputError(
        f"{misfit.place}: it is not two names and a weight, nor is this an adjacency list with one line for each"
        f" node; start a title with #, put quotes round names with spaces, or {_SETTLE}"
    )


def _thirds_are_no_names(rows: list[Row]) -> bool:
    """Whether the numbers in the third column are unlike the names in the first two."""
    names = {cell for row in rows for cell in row.cells[:2]}
    thirds = {cell for row in rows for cell in row.cells[2:]}
    values = [value for value in map(number, names) if value is not None]
    if not values or (all(map(float.is_integer, values)) and not all(map(str.isdecimal, thirds - names))):
        return True
    return not thirds & names and names == {row.cells[0] for row in rows}


def _refuse_matrix(rows: list[Row]) -> None:
    """A square of numbers, with or without labels, would otherwise pass for a small graph on the nodes 0 and 1."""
    for body in (rows, rows[1:]):
        size = len(body)
        if size < 3 or {len(row.cells) for row in body} not in ({size}, {size + 1}):
            continue
        square = [[number(cell) for cell in row.cells[-size:]] for row in body]
        if any(None in values for values in square):
            continue
        binary = all(set(values) <= {0, 1} for values in square)
        hollow = all(square[i][i] == 0 for i in range(size))
        symmetric = all(square[i][j] == square[j][i] for i in range(size) for j in range(i))
        # The adjacency list of a small full graph is a square too, but repeats nothing within a row.
        distinct = all(len(set(row.cells)) == len(row.cells) and all(map(str.isdecimal, row.cells)) for row in body)
        if binary or (hollow and symmetric) or (body is rows and (hollow or symmetric) and not distinct):
            raise InputError(
                f"{rows[0].place}: this looks like an adjacency matrix, which is not read; list the edges instead,"
                " one to a line, under the header 'source target'"
            )
