"""Who the nodes of a new run are."""

import glob
import re
from pathlib import Path

from ...text import natural_key
from ...topology.graph import Graph
from ...topology.load import is_shape, load_graph
from .schema import Config


def _sites(pattern: str) -> list[str]:
    """The names for which a `{node}` pattern matches something on this machine."""
    first, *rest = map(re.escape, pattern.rstrip("/").split("{node}"))
    shape = re.compile(first + "(?P<name>[^/]+)" + "(?P=name)".join(rest))
    paths = glob.glob(glob.escape(pattern.rstrip("/")).replace("{node}", "*"))  # noqa: PTH207
    paths = [path for path in paths if not Path(path).name.startswith("~$")]  # Excel's lock on a file that is open
    folders = [path for path in paths if Path(path).is_dir()]  # a stray file among the sites' folders is no site
    return sorted({match["name"] for path in folders or paths if (match := shape.fullmatch(path))}, key=natural_key)


def first_graph(config: Config) -> Graph:
    """The nodes are those of the topology file, or one for each match of the data's pattern, or else `nodes` many."""
    sites = _sites(config.data) if is_shape(config.topology) and "{node}" in config.data else []
    are_the_nodes = sites and config.nodes in (None, len(sites))  # a run's saved config gives their number
    return load_graph(config.topology, sites if are_the_nodes else config.nodes, config.seed)
