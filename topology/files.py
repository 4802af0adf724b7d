"""Opens a graph file and hands it to the reader for its format."""

import io
import re
from pathlib import Path

from ..errors import InputError
from ..text import printable
from .documents import read_gml, read_graphml, read_node_link
from .graph import Graph
from .lists import read_list
from .shapes import SHAPES

MAX_FILE_MIB = 32

_FORMATS = "an edge list, adjacency list, node-link JSON, GraphML or GML"
_FOREIGN_SUFFIXES = {
    ".dot",
    ".gv",
    ".gexf",
    ".mtx",
    ".net",
    ".npy",
    ".npz",
    ".ods",
    ".toml",
    ".xls",
    ".xlsx",
    ".yaml",
    ".yml",
}
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{])')
_XML_START = re.compile(r"\s*<(\?xml|!--|!DOCTYPE|graphml)")
_GML_START = re.compile(r"^[ \t]*graph\s*\[\s", re.MULTILINE)


def read_graph(path: Path) -> Graph:
    """The connected graph in a file. Its suffix gives the format or, failing that, its first lines do."""
    try:
        return _parse(_read_bytes(path), path.suffix.lower())
    except InputError as error:
        raise InputError(f"{printable(str(path))}: {error}") from None


def _read_bytes(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read((MAX_FILE_MIB << 20) + 1)
    except (OSError, RuntimeError, ValueError) as error:  # the last two: an unknown ~user, and a NUL in the path
        reason = getattr(error, "strerror", None) or "This is no path"
        raise InputError(f"{reason}; give a graph file or one of the shapes {', '.join(SHAPES)}") from None
    if len(data) > MAX_FILE_MIB << 20:
        raise InputError(f"it is larger than {MAX_FILE_MIB} MiB; keep only the edges, as an edge list")
    return data


def _parse(data: bytes, suffix: str) -> Graph:
    if suffix in _FOREIGN_SUFFIXES:
        raise InputError(f"{suffix} files are not read; save the graph as {_FORMATS}")
    if not data.strip():
        raise InputError("it is empty; list the graph's edges in it")
    if suffix in (".graphml", ".xml"):
        return read_graphml(data)
    text = _decode(data)
    if suffix == ".json" or _JSON_START.match(text):
        return read_node_link(text)
    if _XML_START.match(text):
        return read_graphml(data)
    if suffix == ".gml" or _GML_START.search(text, 0, 4096):
        return read_gml(text)
    return read_list(text, suffix)


def _decode(data: bytes) -> str:
    try:
        text = io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: this is not UTF-8 text; save it as UTF-8, as {_FORMATS}") from None
    if "\0" in text:
        raise InputError(f"it holds NUL bytes, as binary and UTF-16 files do; save it as UTF-8, as {_FORMATS}")
    return text
