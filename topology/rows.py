"""Cuts the text of an edge or adjacency list into rows of cells: comments, separators and quotes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ..errors import InputError
from .draft import TOO_MANY_NODES
from .graph import MAX_NODES, quoted

MAX_LINES = MAX_NODES * (MAX_NODES + 64)
MAX_LINE_LENGTH = 100_000
SAMPLE_LINES = 200

_QUOTED = re.compile(
    r"""(?<![^\s,;|:]) (?: "(?:[^"]|""){0,500}+" | '[^']{0,500}+' | \u201c[^\u201d]{0,500}+\u201d ) (?![^\s,;|:])""",
    re.VERBOSE,
)
# A spreadsheet's "#N/A" or "#REF!" stands for a name that went missing, and is no comment.
_COMMENT = re.compile(r"^(?:#(?!N/A|[A-Z/0]+[!?][,;\t])|//|%\s|sep=.$)|\s(?:#+|//)(?:\s|$)")
_PLAIN = re.compile(r"\w[\w\s,;.-]*")  # most lines, which need none of the slower steps
_ATTRIBUTES = re.compile(r"\s\{(?:['\"].*)?\}$")  # as networkx writes them: 0 1 {'weight': 2}
_WEIGHT = re.compile(r"""['"]weight['"]:\s*(?:np\.\w+\()?([^,})]*)""")
_OWNER = re.compile(r"[^:]+:(?=\s|$)")
_ARROW = r"\s(?:--|<?->)\s"
_SPACES = r"\s+"


@dataclass(slots=True)
class Row:
    line: int
    cells: list[str]
    literal: tuple[str, ...] = ()
    """The cells that stood in quotes."""
    colon: bool = False
    """Whether it had the form `node: neighbours`."""
    weight: str | None = None
    """From a trailing `{'weight': 2}`."""

    @property
    def place(self) -> str:
        return f"line {self.line}"


@dataclass(slots=True)
class _Line:
    number: int
    text: str
    mask: str
    """The text with all that is in quotes blanked out, so that what remains is syntax."""
    weight: str | None


def read_rows(text: str) -> list[Row]:
    """The rows that hold anything, less their trailing empty cells."""
    sample = [line.mask for line in islice(_lines(text), SAMPLE_LINES)]
    colons = _most([bool(_OWNER.match(mask)) for mask in sample])
    separator = re.compile(_separator(sample, colons))
    rows: list[Row] = []
    columns: list[set[str]] = [set(), set(), set()]
    for line in _lines(text):
        row = _cut(line, separator, colons)
        if not row.cells:
            continue
        rows.append(row)
        # Refuse a huge graph without reading it all. One column may hold row numbers or weights, but not every one.
        for column, cell in zip(columns, row.cells, strict=False):
            column.add(cell)
        if len(rows) % MAX_NODES == 0 and min(len(column) for column in columns if column) > 2 * MAX_NODES:
            raise InputError(f"{row.place}: {TOO_MANY_NODES}")
    if not any(row.cells[0] for row in rows):  # a spreadsheet's empty first columns
        margin = min((next(i for i, cell in enumerate(row.cells) if cell) for row in rows), default=0)
        for row in rows:
            del row.cells[:margin]
    return rows


def _lines(text: str) -> Iterator[_Line]:
    if text.count("\n") > MAX_LINES:
        raise InputError(f"it has more than {MAX_LINES:,} lines; list each edge once, for at most {MAX_NODES} nodes")
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(
                f"line {number}: it has over {MAX_LINE_LENGTH:,} characters; put each edge on its own line"
            )
        line, weight = line.rstrip().lstrip(" "), None
        if _PLAIN.fullmatch(line):
            yield _Line(number, line, line, None)
            continue
        mask = _QUOTED.sub(lambda match: "_" * len(match[0]), line)
        if _COMMENT.match(mask.lstrip()):
            continue
        if comment := _COMMENT.search(mask):
            mask = mask[: comment.start()].rstrip()
        if mask.endswith("}") and (attributes := _ATTRIBUTES.search(line, 0, len(mask))):
            found = _WEIGHT.search(attributes[0])
            mask, weight = mask[: attributes.start()], found[1] if found else None
        if mask.strip(" \t,;"):
            yield _Line(number, line[: len(mask)], mask, weight)


def _most(votes: list[bool]) -> bool:
    """Half is enough: titles and lone names have no separator."""
    return any(votes) and 2 * sum(votes) >= len(votes)


def _separator(sample: list[str], colons: bool) -> str:
    """The pattern that parts the cells."""
    if colons:
        owners = [mask.partition(":")[0].strip() for mask in sample if ":" in mask]
        marks = [mark for mark in ";," if any(mark in mask.partition(":")[2] for mask in sample)]
        return marks[0] if marks else r"\t" if any(" " in owner for owner in owners) else _SPACES
    # A spreadsheet puts single tabs between the cells of its first row, so a run of them below is an empty cell.
    tabbed = [mask for mask in sample if "\t" in mask]
    if any("\t\t" in mask for mask in tabbed) and re.fullmatch(r"[^\t]*(\t[^\t]+){2,}", tabbed[0]):
        return r"\t"
    if _most([bool(re.fullmatch(r"[0-9.\s]+", mask)) for mask in sample]) and not re.search(r" .*\t|\t.* ", sample[0]):
        return _SPACES  # tabs and spaces may be mixed, since no number holds one
    if _most([bool(re.fullmatch(r"[^\s,;]+ +[^\s,;]+ +[0-9]+,[0-9]+", mask)) for mask in sample]):
        return _SPACES  # the comma in "a b 0,5" is a decimal one
    for mark in (r"(?<![,;\t])\t+", ";", ",", r"\|", _ARROW):
        if _most([bool(re.search(mark, mask.lstrip())) for mask in sample]):
            return mark
    return _SPACES


def _cut(line: _Line, separator: re.Pattern[str], colons: bool) -> Row:
    if _PLAIN.fullmatch(line.text) and line.text[-1].isalnum():
        return Row(line.number, list(map(str.strip, separator.split(line.text))), weight=line.weight)
    spans, start, end = [], 0, len(line.mask)
    owner = _OWNER.match(line.mask) if colons else None
    if owner:
        spans.append((0, owner.end() - 1))
        start = owner.end()
    spaced = separator.pattern == _SPACES
    if spaced and (comment := re.search(r"\s#(?![0-9])", line.mask)):
        end = comment.start()
    for match in separator.finditer(line.mask, start, end):
        spans.append((start, match.start()))
        start = match.end()
    spans.append((start, end))

    cells, literal = [], set()
    for start, end in spans:
        cell = line.text[start:end].strip()
        if cell.startswith(('"', "'", "\u201c")) and _QUOTED.fullmatch(cell):
            cell = cell[1:-1].replace('""', '"') if cell[0] == '"' else cell[1:-1]
            literal.add(cell)
        elif cell.startswith('"'):
            raise InputError(
                f"line {line.number}: the quotes in {quoted(cell)} do not enclose it; close them at its end"
            )
        elif spaced and not cell:
            continue
        cells.append(cell)
    while cells and not cells[-1]:
        cells.pop()
    return Row(line.number, cells, tuple(literal), bool(owner), line.weight)
