"""Counts the file descriptors that daemons and commands need, as ZeroMQ aborts or drops peers when they run out."""

import os
import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...errors import InputError
from ...protocol.messages import MAX_CHUNK
from ...text import counted
from ...topology.graph import Graph, quoted
from ..config.schema import Config
from ..storage.run_folder import RunFolder

if TYPE_CHECKING:
    from ..learning.experiment import Experiment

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


def _shortage(who: str, needed: int, limit: int) -> InputError:
    return InputError(
        f"{who} needs {needed} file descriptors, and its limit on open files is {limit}; "
        f"start it after `ulimit -n {needed}`, which may take a higher hard limit (LimitNOFILE under systemd)"
    )


def require_spare(who: str, least: int) -> int:
    """Raise the limit, and return how many descriptors a command may use for connections; at least `least`."""
    limit, taken = raise_limit(), _in_use() + COMMAND_RESERVE
    if limit - taken < least:
        raise _shortage(who, taken + least, limit)
    return limit - taken


def has_fast_lanes(encrypted: bool, model_size: int) -> bool:
    """Return whether a daemon keeps a second connection to each peer, for its requests."""
    return encrypted and model_size > MAX_CHUNK


@dataclass(frozen=True)
class Budget:
    """A daemon's limit on file descriptors, and how many each peer takes."""

    limit: int
    per_peer: int

    @classmethod
    def of_this_process(cls, fast_lanes: bool) -> "Budget":
        """Raise the limit and return the budget. A peer takes a socket, its connection, and its connection back."""
        return cls(raise_limit(), (PER_SOCKET + 2) * (2 if fast_lanes else 1))

    def check(self, who: str, peers: int, inherited: int = 0) -> None:
        """Raise an InputError with the number needed, unless there are enough for so many peers."""
        if (needed := inherited + DAEMON_RESERVE + peers * self.per_peer) > self.limit:
            raise _shortage(f"{who}, with {counted(peers, 'peer')},", needed, self.limit)


def peer_count(config: Config, graphs: Sequence[Graph], name: str) -> int:
    """Return the most peers that this node has connections to while these graphs hold, one after another."""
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
    budget = Budget.of_this_process(has_fast_lanes(config.transport == "tcp", experiment.first.layout.size))
    budget.check(f"node {quoted(name)}", peers, _in_use())


def check_descriptors_in(run: RunFolder, experiment: "Experiment") -> None:
    """`check_descriptors` for the graphs that a stored run has yet to go through. Call it after any change to them."""
    roster = run.roster(next(iter(experiment.data))).roster
    done = min(run.node(name).history().round for name in experiment.data)
    check_descriptors(experiment, roster.graphs_from(done + 1))


def check_change(config: Config, old: Graph, new: Graph, states: Mapping[str, Mapping[str, Any]]) -> None:
    """Raise unless each daemon that reported one of these states can take the new graph. It keeps its old links."""
    for name, state in states.items():
        if state["budget"] is not None:
            gained = peer_count(config, [old, new], name) - peer_count(config, [old], name)
            peers = max(peer_count(config, [new], name), min(len(new.names) - 1, state["links"] + gained))
            state["budget"].check(f"after this change node {quoted(name)}", peers)
