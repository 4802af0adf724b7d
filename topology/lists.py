"""Reads edge lists and adjacency lists, and tells one from the other.

"0 1 2" is an edge of weight 2 in one and a node with two neighbours in the other. A header, colons or the suffix
settle it. Failing those, a reading is taken only if the rows as a whole bear it out.
"""

import re
import unicodedata
from collections import Counter
from itertools import filterfalse

import networkx as nx

from ..errors import InputError
from ..tabular.delimited import Record, as_number
from .graph import MAX_NODES, TOO_MANY_NODES, quoted
from .list_header import ADJACENCY, Columns, split_header
from .list_syntax import read_rows

_SETTLE = "put the header 'source target weight' or 'node neighbours' above the rows, with their separator"
_MULTILINE = (
    "it has one name, which starts another line too, as in a multiline adjacency list; give two names to a line"
)
# These are more likely a comment, another separator or a missing value than a name.
_NO_NAME = re.compile(r"^#|\s#(?![0-9])|^[,;]|[,;:]$|^[(\[{][^)\]}]*$|^[0-9.]+([\s,;|]+[0-9.]+)+$|^<?-+>?$")
_MISSING = {"nan", "na", "n/a", "<na>", "null", "none", "inf", "-inf"}


def read_list(text: str, suffix: str, notices: list[str]) -> "nx.Graph[str]":
    rows, colons, weights = read_rows(text)
    is_adjacency = colons or suffix in (".adjlist", ".adj")
    rows, columns = split_header(rows, text, is_adjacency, notices)
    if not columns:
        _refuse_matrix(rows)
        starts = Counter(row.cells[0] for row in rows)
        if lone := next((row for row in rows if len(row.cells) == 1 and starts[row.cells[0]] > 1), None):
            raise InputError(f"line {lone.line}: {_MULTILINE}")
        is_adjacency = is_adjacency or (suffix not in (".edgelist", ".edges") and _is_adjacency(rows))
        columns = ADJACENCY if is_adjacency else Columns((0, 1), weight=2, width=3)
    mentions = Counter(name for row in rows for name in columns.names_in(row))
    if len(mentions) > 2 * MAX_NODES:
        raise InputError(TOO_MANY_NODES)
    whole = _whole_numbers(set(mentions), text)
    graph: nx.Graph[str] = nx.Graph()
    for row in rows:
        owner, *others = names = [whole.get(name, name) for name in columns.names_in(row)]
        for name in filterfalse(graph.has_node, names):
            graph.add_node(name, line=row.line)
        weight = weights.get(row.line) or columns.weight_in(row)
        for other in others:
            graph.add_edge(owner, other, **{"line": row.line, "weight": weight} if weight else {})
    _refuse_slips(graph, mentions, text, columns is ADJACENCY)
    return graph


def _is_adjacency(rows: list[Record]) -> bool:
    """Which kind of list the rows' shape shows. Fails if it shows neither."""
    odd = [row for row in rows if len(row.cells) != 2]
    if not odd:
        return False  # both readings give the same graph
    lists = {row.cells[0]: set(row.cells[1:]) - {""} for row in rows}
    # In an adjacency list no node has two lines, and no line has a name twice.
    possible = len(lists) == len(rows) and all(len(set(row.cells)) == len(row.cells) for row in rows)
    complete = possible and all(others <= lists.keys() for others in lists.values())
    if complete and all(owner in lists[other] for owner, others in lists.items() for other in others):
        return True
    if misfit := next((row for row in odd if len(row.cells) != 3 or as_number(row.cells[2]) is None), None):
        if complete and any(len(row.cells) > 2 for row in odd):
            return True
        raise InputError(
            f"line {misfit.line}: it is not two names and a weight, nor is this an adjacency list with one line for "
            f"each node; start a title with #, put quotes round names with spaces, or {_SETTLE}"
        )
    names, thirds = {cell for row in rows for cell in row.cells[:2]}, {row.cells[2] for row in odd}
    numbers = [number for number in map(as_number, names) if number is not None]
    fractions = all(map(float.is_integer, numbers)) and not all(map(str.isdecimal, thirds - names))
    if not possible or not numbers or fractions or (not thirds & names and names == lists.keys()):
        return False
    raise InputError(f"line {odd[0].line}: {quoted(odd[0].cells[2])} may be a weight or a neighbour; {_SETTLE}")


def _refuse_matrix(rows: list[Record]) -> None:
    """A square of numbers, with or without labels, would otherwise pass for a small graph on the nodes 0 and 1."""
    for body in (rows, rows[1:]):
        if (size := len(body)) < 3 or {len(row.cells) for row in body} not in ({size}, {size + 1}):
            continue
        square = [tuple(map(as_number, row.cells[-size:])) for row in body]
        # The adjacency list of a small full graph is a square too, but repeats nothing within a row.
        repeats = body is rows and any(len(set(values)) < size for values in square)
        signs = (square == list(zip(*square, strict=True))) + all(square[i][i] == 0 for i in range(size)) + repeats
        if not any(None in values for values in square) and (signs > 1 or set().union(*square) <= {0, 1}):
            raise InputError(f"line {rows[0].line}: an adjacency matrix is not read; list the edges, one to a line")


def _whole_numbers(names: set[str], text: str) -> dict[str, str]:
    """Where the nodes are numbered, undo the 7.0 or 7e+00 that pandas and numpy write for 7."""
    numbers = {name: as_number(name) for name in names if re.search("[.eE]", name) and f'"{name}"' not in text}
    whole = {name: str(int(number)) for name, number in numbers.items() if number is not None and number.is_integer()}
    return whole if all(name.isdecimal() or name in whole for name in names) else {}


def _refuse_slips(graph: "nx.Graph[str]", mentions: Counter[str], text: str, is_adjacency: bool) -> None:
    """In a list any new spelling is a new node. A name in quotes is taken as it stands."""
    numbered = all(name.isdecimal() or name.lower() in _MISSING for name in graph)
    spellings: dict[str, str] = {}
    lines = nx.get_node_attributes(graph, "line")
    for name, line in lines.items():
        key = re.sub(r"\.0*$|[\0\u200b\ufeff]", "", " ".join(unicodedata.normalize("NFKC", name).casefold().split()))
        twin, parts = spellings.setdefault(key, name), re.split(r"[\s,;|]+", name)
        if (
            is_adjacency
            and mentions[name] == 1
            and len(parts) > 1
            and (": " in name or all(map(graph.has_node, parts)))
        ):
            raise InputError(f"line {line}: {quoted(name)} looks like several neighbours; give each its own cell")
        # A slip is made once. Names such as "a" and "A" that both recur are meant to differ.
        if twin != name and min(mentions[name], mentions[twin]) == 1:
            problem = f"another spelling of {twin!a} (line {lines[twin]})"
        elif _NO_NAME.search(name):
            problem = "a comment or several names"
        elif numbered and not name.isdecimal():
            problem = "a missing value"
        else:
            continue
        if '"{}"'.format(name.replace('"', '""')) not in text:
            raise InputError(
                f"line {line}: {quoted(name)} looks like {problem}; correct it, or put it in double quotes"
            )
