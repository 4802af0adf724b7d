"""A run's scores round by round."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from ..node.events import Event, EventReader
from ..node.run_folder import RunFolder

SHARES = re.compile(r"accuracy|map|rank\d+")
CLOSE_ENOUGH = 0.01


def lower_is_better(metric: str) -> bool:
    return bool(re.search(r"(^|_)(loss|error|mae|mse|rmse|mape|lpips|perplexity)($|_)", metric))


@dataclass(frozen=True)
class NodeLog:
    events: list[Event]
    rounds: dict[int, Event]
    """In order. Where a round was done again after a crash, the later event stands."""

    @classmethod
    def read(cls, run: RunFolder, name: str) -> "NodeLog":
        events = list(EventReader(run.node(name).events).new())
        return cls(events, dict(sorted({e["round"]: e for e in events if e["event"] == "round"}.items())))

    @property
    def start(self) -> Event:
        return next((event for event in self.events if event["event"] == "start"), {})

    @property
    def bytes_sent(self) -> int:
        return sum(event.get("bytes_sent", 0) for event in self.events)

    @property
    def seconds(self) -> float:
        """For how long its daemons ran, without the pause before a resume."""
        gaps = (
            later["time"] - earlier["time"] for earlier, later in pairwise(self.events) if later["event"] != "start"
        )
        return float(sum(gaps))


def mean_curve(logs: Sequence[NodeLog], metric: str) -> dict[int, float]:
    """By round, the mean over the nodes that were scored in it."""
    values: dict[int, list[float | None]] = {}
    for log in logs:
        for round, event in log.rounds.items():
            if metric in event["metrics"]:
                values.setdefault(round, []).append(event["metrics"][metric])
    return {round: fmean(found) for round, found in sorted(values.items()) if None not in found}  # type: ignore[arg-type]


def converged_at(curve: dict[int, float], metric: str) -> int | None:
    """The first round within a point of the run's best, or within 1% for a score that is not a share."""
    if not curve:
        return None
    best = (min if lower_is_better(metric) else max)(curve.values())
    margin = CLOSE_ENOUGH * (1 if SHARES.fullmatch(metric) else abs(best))
    return next(round for round, value in curve.items() if abs(value - best) <= margin)
