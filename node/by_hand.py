"""What one folder can tell of nodes that were started by hand, and so keep their logs at their own sites."""

from collections.abc import Collection, Mapping

from ..topology.graph import listed, quoted
from ..topology.roster import Roster
from .history import History
from .run_folder import RunFolder, file_name

UNKNOWN = "unknown"
"""The state of a node that may have finished, failed or never started."""


def is_unknown(run: RunFolder, roster: Roster, name: str, history: History) -> bool:
    """Whether this folder cannot tell what became of the node: it did not run here, and no log of its end is here."""
    return roster.is_by_hand and history.exit is None and not (run.node(name).path / "pid").exists()


def sightings(histories: Mapping[str, History], rounds: int) -> dict[str, str]:
    """For each node whose model counted in the last round of one of these logs, the latest such round, in words."""
    return {
        peer: f"its model counted in round {history.round} of {rounds} at node {quoted(name)}"
        for name, history in sorted(histories.items(), key=lambda item: item[1].round)
        for peer in history.last_round.get("used", {})
        if peer != name
    }


def advice(run: RunFolder, names: Collection[str]) -> str:
    """How to make these nodes known here."""
    folder = f"nodes/{file_name(*names) if len(names) == 1 else 'NAME'}"
    return (
        f"there is no log of {listed(names)} here, or none to the end; once a node has exited, "
        f"copy {folder}/events.jsonl from its site into {run.path / folder}"
    )
