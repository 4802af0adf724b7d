"""What one folder can tell of nodes that were started by hand, and so keep their logs at their own sites."""

from collections.abc import Collection, Iterable, Mapping

from ...errors import CoveyError
from ...topology.graph import listed, quoted
from ...topology.roster import Roster
from ..storage.history import History
from ..storage.run_folder import RunFolder, file_name

UNKNOWN = "unknown"
"""The state of a node that may have finished, failed or never started."""


class NoLogsError(CoveyError):
    """No node's log is here. That says nothing against the run, so the status is that of any run with unknown nodes."""

    exit_status = 3


def is_unknown(run: RunFolder, roster: Roster, name: str, history: History) -> bool:
    """Whether this folder cannot tell what became of the node: it did not run here, and no log of its end is here."""
    return roster.is_by_hand and history.exit is None and not (run.node(name).path / "pid").exists()


def total_of(run: RunFolder, roster: Roster, histories: Iterable[History]) -> int:
    """Return the run's total of rounds. Sites that start their own nodes may have raised it without this folder."""
    reached = [history.round for history in histories if roster.is_by_hand]
    return max([run.config().rounds, *reached])


def sightings(histories: Mapping[str, History], rounds: int) -> dict[str, str]:
    """For each node whose model counted in the last round of one of these logs, the latest such round, in words."""
    return {
        peer: f"its model counted in round {history.round} of {rounds} at node {quoted(name)}"
        for name, history in sorted(histories.items(), key=lambda item: item[1].round)
        for peer in history.last_round.get("used", {})
        if peer != name
    }


def going_on(total: int) -> str:
    """Return the command that brings all sites together again. A node with rounds left waits for the others."""
    return f"covey node FOLDER --rounds {total}, at each site"


def breaking_off(history: History) -> str:
    """Say where a log without an end stops."""
    return f"breaks off after round {history.round}" if history.round else "breaks off in round 1"


def _copying(run: RunFolder, names: Collection[str]) -> str:
    folder = f"nodes/{file_name(*names) if len(names) == 1 else 'NAME'}"
    return f"copy {folder}/events.jsonl from its site into {run.path / folder}"


def advice(run: RunFolder, names: Collection[str]) -> str:
    """Say how to make these nodes known here."""
    partial = {name: history for name in names if (history := run.node(name).history()).start}
    parts = []
    if missing := [name for name in names if name not in partial]:
        parts.append(f"there is no log of {listed(missing)} here; once a node has exited, {_copying(run, missing)}")
    if partial:
        first, *others = partial
        roster = run.roster().roster
        total = total_of(run, roster, (run.node(name).history() for name in roster.names))
        parts.append(
            f"the log of {quoted(first)} {breaking_off(partial[first])}"
            + (f", and there is no end to that of {listed(others)}" if others else "")
            + f"; if the site has more of it, {_copying(run, partial)} again; if not, the node was killed: "
            f"start it again while the others run, or else go on with: {going_on(2 * total)}"
        )
    return "; ".join(parts)
