"""Leave one site out: a run on all sites but one, whose final models are then scored on that one."""

import math
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from ...errors import CoveyError, InputError
from ...node.config.node_names import first_graph
from ...node.config.schema import Config
from ...node.deploy.registry import launcher_for
from ...node.files import read_json, write_json
from ...node.storage.run_folder import RunFolder
from ...topology.graph import Graph, listed, quoted
from ...topology.load import is_shape, load_graph
from ..diagnosis import RunWarning, left_out
from ..summary import Summary, over_nodes

FORMAT = 1
AXIS = "held out"


def _sites(config: Config) -> Sequence[str]:
    has_named_nodes = config.nodes or not launcher_for(config).on_one_machine or not is_shape(config.topology)
    if "{node}" not in config.data or has_named_nodes:
        raise InputError(
            "--hold-out takes its sites from a pattern such as --data 'sites/{node}'; "
            "give no --nodes, --hosts or topology file"
        )
    return first_graph(config).names


def sites_to_hold_out(config: Config, wanted: str) -> list[str]:
    """Return the sites that `wanted` names: `all`, or names with commas between."""
    sites = _sites(config)
    if len(sites) < 2:
        raise InputError(f"--hold-out needs two sites or more, and {config.data} matches only {listed(sites)}")
    chosen = list(sites) if wanted.strip().lower() == "all" else list(dict.fromkeys(map(str.strip, wanted.split(","))))
    if unknown := [name for name in chosen if name not in sites]:
        raise InputError(f"--hold-out: there is no site {quoted(unknown[0])}; use all, or any of {listed(sites)}")
    return chosen


def graph_without(config: Config, site: str) -> Graph:
    """Return the config's topology, laid out for all sites but this one."""
    return load_graph(config.topology, [name for name in _sites(config) if name != site], config.seed)


def data_of(config: Config, site: str) -> str:
    """Return the path of one site's data."""
    return config.data.replace("{node}", site)


def _score(run: RunFolder, nodes: list[str], site: str) -> dict[str, dict[str, float | None]]:
    import torch

    from ...node.daemon.process import cores
    from ...node.storage.state_files import state_digest
    from ..trained import Trained

    config = run.config()
    torch.set_num_threads(config.threads or cores())
    by_model, scores = {}, {}
    for name in nodes:
        trained = Trained.load(run, name, config.device)
        if (key := state_digest(trained.model.state_dict())) not in by_model:  # under a leader, all have the same one
            by_model[key] = trained.evaluate(data_of(config, site))
        scores[name] = {metric: value if math.isfinite(value) else None for metric, value in by_model[key].items()}
    return scores


def scored_on(site: str, run: RunFolder, summary: Summary) -> Summary:
    """Return the summary, with each node's scores on the unseen site in place of those on its own."""
    file = run.path / "unseen.json"
    if not file.exists():
        # In a child, since the threads or the GPU that scoring starts would be fatal to daemons forked later.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            try:
                scores = child.submit(_score, run, summary["counted"], site).result()
            except BrokenProcessPool:
                raise CoveyError(f"scoring {run.path} on {site} was killed; it may have run out of memory") from None
        write_json(file, FORMAT, site=site, nodes=scores)
    scores = read_json(file, FORMAT, "nodes")
    nodes = {name: node | {"metrics": scores.get(name, {})} for name, node in summary["nodes"].items()}
    blanks = [RunWarning(kind=each["kind"], text=f"on {quoted(site)}, {each['text']}") for each in left_out(scores)]
    return summary | {"nodes": nodes, "warnings": summary["warnings"] + blanks} | over_nodes(scores.values())
