"""Rewrites a list's comments, arrows, colons and attributes, so that the reader of tables can cut it into rows."""

import re
from itertools import islice

from ..errors import InputError
from ..tabular.delimited import HEAD_ROWS, SPACES, Record, find_separator, records
from .graph import MAX_NODES, TOO_MANY_NODES

MAX_LINES = MAX_NODES * (MAX_NODES + 64)
MAX_CELLS = 4 * MAX_LINES
MAX_LINE_LENGTH = 100_000

_PLAIN = re.compile(r"[\w\s,;.]*")
_SYNTAX = re.compile(
    r"""(?<![^\s,;|:]) ("(?:[^"]|""){0,500}+" | '[^']{0,500}+' | \u201c[^\u201d]{0,500}+\u201d) (?![^\s,;|:])
      | ^\s*+ (?:\#(?!N/A|[A-Z/0]+[!?][,;\t]) | // | %\s | sep=.$) .*  # a spreadsheet's #REF! is a lost name
      | \s (?:\#++|//) (?:\s.*|$)
      | [\s,;|] \{ (?:['"].* | \}$)  # as networkx writes attributes: 0 1 {'weight': 2}
      | (?P<arrow>\s(?:--|<?->)\s)""",
    re.VERBOSE,
)
_WEIGHT = re.compile(r"""['"]weight['"]:\s*(?:np\.\w+\()?([^,})]*)""")
_OWNER = re.compile(r'^("[^"]*"|[^:"]+):(?:\s+|$)')


def read_rows(text: str) -> tuple[list[Record], bool, dict[int, str]]:
    """Return the rows without empty margins, whether they are `node: neighbours`, and attributes' weights by line."""
    if text.count("\n") > MAX_LINES:
        raise InputError(f"it has more than {MAX_LINES:,} lines; list each edge once, for at most {MAX_NODES} nodes")
    lines, weights = text.split("\n"), {}
    for index, line in enumerate(lines):
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"line {index + 1}: it has over {MAX_LINE_LENGTH:,} characters; give each edge a line")
        lines[index] = line.rstrip() if _PLAIN.fullmatch(line) else _SYNTAX.sub(_rewritten, line.rstrip())
        if "{" in line and (weight := _WEIGHT.search(line)):
            weights[index + 1] = weight[1]
    several = (line for line in lines if re.search(r"[\s,;|]|:$", re.sub('".*?"', "_", line.strip())))
    separator, colons = _separator(list(islice(several, HEAD_ROWS)))
    if colons:
        top = next(index for index, line in enumerate(lines) if _OWNER.match(line))
        titles = [line and '"{}"'.format(line.replace('"', "")) for line in lines[:top]]
        lines = titles + [_OWNER.sub(rf"\1{separator}", line) for line in lines[top:]]
    if separator == SPACES:
        lines = [re.sub(r'\s#(?![0-9])[^"]*$', "", line) if "#" in line else line for line in lines]
    # Under a spreadsheet's first row, a run of tabs is an empty cell. In a list that was typed, it only aligns.
    if separator == "\t" and not re.fullmatch(r"[^\t]*(\t[^\t]+){2,}", next((x for x in lines if "\t" in x), "")):
        lines = [re.sub("\t+", "\t", line) for line in lines]
    rows, firsts, seconds, size = [], set(), set(), 0
    for row in records((f"{line}\n" for line in lines), separator, skip_spaces=True):
        if row.last_line > row.line or "\n" in row.cells[-1]:
            raise InputError(f"line {row.line}: the quotes are not closed; close them at the end of the name")
        if len(row.cells) > 2 * MAX_NODES or (size := size + len(row.cells)) > MAX_CELLS:
            raise InputError(f"line {row.line}: it has more values than {MAX_NODES} nodes need; list each edge once")
        row.cells[:] = [cell if f'"{cell}"' in lines[row.line - 1] else cell.strip() for cell in row.cells]
        while not row.cells[-1]:
            row.cells.pop()
        rows.append(row)
        # Refuse a huge graph without reading it all. One column may hold row numbers or weights, but not both.
        firsts.add(row.cells[0])
        seconds.add(row.cells[:2][-1])
        if min(len(firsts), len(seconds)) > 2 * MAX_NODES:
            raise InputError(f"line {row.line}: {TOO_MANY_NODES}")
    margin = min((next(place for place, cell in enumerate(row.cells) if cell) for row in rows), default=0)
    for row in rows:
        del row.cells[:margin]
    return rows, colons, weights


def _separator(sample: list[str]) -> tuple[str, bool]:
    owners = [match for line in sample if (match := _OWNER.match(line))]
    if owners and 2 * len(owners) >= len(sample):
        marks = [mark for mark in ";," if any(mark in re.sub('".*?"', "", m.string[m.end() :]) for m in owners)]
        return marks[0] if marks else "\t" if any(re.match('[^"]+ .', m[1]) for m in owners) else SPACES, True
    cells = {cell.strip() for line in sample if len(parts := re.split("[\t,;|]", line)) > 1 for cell in parts}
    sample = [line for line in sample if line not in cells]  # a lone name with a space in it tells nothing
    numbers = [line.strip() for line in sample if re.fullmatch(r"[0-9.\s]+", line)]
    if 2 * len(numbers) > len(sample) and any(" " in line for line in numbers):
        return SPACES, False  # tabs and spaces may be mixed, since no number holds one
    return find_separator(lambda: (f"{line}\n" for line in sample[len(sample) // 2 :])), False  # titles stand above


def _rewritten(match: re.Match[str]) -> str:
    if match[1]:
        return f'"{match[1][1:-1]}"'
    return "\t" if match["arrow"] else ""
