"""Counts the file descriptors that daemons and commands need, as ZeroMQ aborts or drops peers when they run out."""

import os
import resource
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import InputError
from ..protocol.messages import MAX_CHUNK
from ..text import counted
from ..topology.graph import Graph, quoted
from .config import Config
from .run_folder import RunFolder

if TYPE_CHECKING:
    from .experiment import Experiment

WANTED = 10240
"""Enough for a daemon with 1,023 peers."""
PER_SOCKET = 1 if sys.platform == "linux" else 2
"""Each ZeroMQ socket and thread is woken through an eventfd, or elsewhere through a pair of sockets."""
DAEMON_RESERVE = 40 + 20 * PER_SOCKET
"""For a daemon's event loop, ZeroMQ's threads, the log, a checkpoint, the operator and the data that it reads."""
COMMAND_RESERVE = 16
"""For the files that a command opens while it is connected to daemons."""


def raise_limit() -> int:
    """Raise this process's soft limit as far as the hard limit allows and is of use. Returns the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return sys.maxsize
    limit = max(soft, WANTED if hard == resource.RLIM_INFINITY else min(hard, WANTED))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def _in_use() -> int:
    return len(os.listdir("/dev/fd"))  # noqa: PTH208


def spare() -> int:
    """Raise the limit, and return how many more descriptors a command may use for connections."""
    return raise_limit() - _in_use() - COMMAND_RESERVE


def shortage(who: str, needed: int) -> InputError:
    return InputError(
        f"{who} needs {needed} file descriptors, and the limit on open files is {raise_limit()}; "
        f"raise it with `ulimit -n {needed}`, or LimitNOFILE under systemd"
    )


def has_fast_lanes(encrypted: bool, model_size: int) -> bool:
    """Whether a daemon keeps a second connection to each peer, for its requests."""
    return encrypted and model_size > MAX_CHUNK


def per_peer(fast_lanes: bool) -> int:
    """A socket, its connection to the peer, and the peer's connection back."""
    return (PER_SOCKET + 2) * (2 if fast_lanes else 1)


def peer_count(config: Config, graphs: Sequence[Graph], name: str) -> int:
    """The most peers that this node has connections to while these graphs hold, one after another."""
    members, voters = graphs[-1].names, config.leader.voters
    if config.mode == "leader":  # any voter may come to lead
        return len(voters) if voters and name not in voters else len(members) - 1
    if every := config.gossip.redraw_every:
        degrees = sum(max(map(len, graph.neighbours.values())) for graph in graphs)
        return min(len(members) - 1, degrees * -(-config.rounds // every))
    return len({peer for graph in graphs for peer in graph.neighbours.get(name, ())})


def check_descriptors(experiment: "Experiment", graphs: Sequence[Graph]) -> None:
    """Raise an InputError with the number needed, unless each of the experiment's local nodes can reach all its peers.

    Call it in the process that becomes or forks the daemons, once the data is loaded. For a new run, do so before its
    folder is made, as `check_descriptors(experiment, [graph])`. For one that exists, use `check_descriptors_in`.
    """
    config = experiment.config
    peers, name = max((peer_count(config, graphs, name), name) for name in experiment.data)
    each = per_peer(has_fast_lanes(config.transport == "tcp", experiment.first.layout.size))
    if raise_limit() < (needed := _in_use() + DAEMON_RESERVE + peers * each):
        raise shortage(f"node {quoted(name)}, with {counted(peers, 'peer')},", needed)


def check_descriptors_in(run: RunFolder, experiment: "Experiment") -> None:
    """`check_descriptors` for the graphs that a stored run has yet to go through. Call it after any change to them."""
    roster = run.roster(next(iter(experiment.data))).roster
    done = min(run.node(name).history().round for name in experiment.data)
    check_descriptors(experiment, roster.graphs_from(done + 1))
