"""What a task or method may add to the report. Give plain text throughout: the report escapes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]
    """Numbers are rounded for show, and None is a dash."""


@dataclass(frozen=True)
class Lines:
    """A chart by round."""

    title: str
    series: Mapping[str, Mapping[int, float | None]]
    """Each line's values by round. None leaves a gap."""
    reference: tuple[str, float] | None = None
    """A named level to mark, such as chance."""


@dataclass(frozen=True)
class Bars:
    title: str
    values: Mapping[str, float | None]
    reference: tuple[str, float] | None = None


@dataclass(frozen=True)
class Pictures:
    """A row of pictures side by side. Small ones are enlarged without smoothing."""

    title: str
    pngs: Mapping[str, bytes]
    """The content of a PNG file under each caption."""


Figure = Table | Lines | Bars | Pictures


@dataclass(frozen=True)
class Panel:
    title: str
    note: str = ""
    figures: Sequence[Figure] = ()


class NodeData(Protocol):
    """A task's `Parts`, as a panel reads them."""

    @property
    def train(self) -> Any: ...
    @property
    def validation(self) -> Any: ...
    @property
    def test(self) -> Any: ...


class RunView(Protocol):
    """A run, finished or not, as a `panels` method sees it.

    Let any error rise: the report keeps the panels yielded so far, and says in one line why the rest are missing.
    """

    @property
    def rounds(self) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        """Each honest node's `round` events, in order."""

    def finished_node(self) -> str:
        """The honest node with the newest model; of several, the first."""

    def model(self, node: str) -> "nn.Module":
        """The node's newest model, on the CPU and in evaluation mode."""

    def data(self, node: str) -> NodeData:
        """The node's data, read again from where the run had it."""


def values_by_round(events: Iterable[Mapping[str, Any]], *keys: str) -> dict[int, float | None]:
    """The number at a place in one node's round events, for the rounds that have it."""
    values: dict[int, Any] = {event["round"]: event for event in events}
    for key in keys:
        values = {round: value[key] for round, value in values.items() if value and key in value}
    return values


def by_round(run: RunView, *keys: str) -> dict[str, dict[int, float | None]]:
    """For `Lines`: each node's number at a place in its round events, such as `by_round(run, "training", "loss")`."""
    return {name: values_by_round(events, *keys) for name, events in run.rounds.items()}


def weights_by_round(run: RunView) -> dict[str, dict[int, float | None]]:
    """For `Lines`: each node's share of the result under a leader, and 0 where its update went unused."""
    used = {event["round"]: event["used"] for events in run.rounds.values() for event in events if event["used"]}
    names = dict.fromkeys([*run.rounds, *(name for shares in used.values() for name in shares)])
    return {name: {round: used[round].get(name, 0.0) for round in sorted(used)} for name in names}
