"""Counts up one node's rounds: those that it missed, spent alone, trained in, and lost its update in."""

from collections import Counter
from dataclasses import dataclass, field

from ..node.events import Event
from .curves import NodeLog


@dataclass
class Tally:
    """Where a round was done again after a crash, the later event stands. Rounds still to be redone are left out."""

    start: Event
    last: Event
    rounds: int = 0
    missed: int = 0
    alone: Counter[str] = field(default_factory=Counter)
    """By cause: `unheard`, `declined`, or `unknown` where an older log does not say."""
    trained: list[int] = field(default_factory=list)
    stepped: bool = False
    """Whether it took a step, or may have: a method need not report its steps."""
    not_finite: set[int] = field(default_factory=set)
    """The rounds in which its training loss was not finite."""
    void: set[int] = field(default_factory=set)
    """The rounds that it led, and that came to nothing since updates were dropped."""
    drops: dict[tuple[str, int], str] = field(default_factory=dict)
    """Why it dropped an update, by sender and round."""
    losses: list[float | None] = field(default_factory=list)
    """The held-out loss of each round."""
    training_losses: list[float] = field(default_factory=list)
    """Those that were finite."""
    warnings: list[dict[str, str]] = field(default_factory=list)
    """The task's, from every start."""

    @property
    def rounds_alone(self) -> int:
        return self.alone.total()


def _alone_in(event: Event, name: str, lacks_peers: bool) -> str | None:
    if "alone" in event:
        return str(event["alone"] or "") or None
    # In a log without that field, only the node that combined knows whose models counted.
    if event["used"].keys() - {name} or event["leader"] not in (None, name):
        return None
    return "declined" if event["judgements"].keys() - {name} else "unheard" if lacks_peers else "unknown"


def tally(name: str, log: NodeLog) -> Tally:
    absent: set[str] = set()
    alone: dict[int, str | None] = {}
    found = Tally(log.start, {})
    for event in log.events:
        match event["event"]:
            case "start":
                absent.clear()
                found.warnings += event.get("warnings", ())
            case "peer":
                (absent.discard if event["alive"] else absent.add)(event["peer"])
            case "dropped":
                found.drops[event["sender"], event["round"]] = event["reason"]
            case "round":
                found.last, alone[event["round"]] = event, _alone_in(event, name, bool(absent))
    reached, troubled = found.last.get("round", 0), {round for _, round in found.drops}
    standing = {round: event for round, event in log.rounds.items() if round <= reached}
    found.rounds, found.missed = len(standing), reached - len(standing)
    found.alone.update(filter(None, map(alone.get, standing)))
    for round, event in standing.items():
        if event["training"] or event["seconds"].get("train"):
            found.trained.append(round)
            found.stepped |= event["training"].get("steps") != 0
        if event["training"].get("loss", 0) is None:
            found.not_finite.add(round)
        elif "loss" in event["training"]:
            found.training_losses.append(event["training"]["loss"])
        if event["leader"] == name and not event["used"] and round in troubled:
            found.void.add(round)
        if "loss" in event["metrics"]:
            found.losses.append(event["metrics"]["loss"])
    return found
