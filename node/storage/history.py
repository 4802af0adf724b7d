"""What a node's log comes to so far."""

from collections import Counter
from dataclasses import dataclass, field

from .events import Event, EventReader


@dataclass
class History:
    reader: EventReader
    start: Event = field(default_factory=dict)
    last_round: Event = field(default_factory=dict)
    exit: Event | None = None
    """None while the node runs, and after it was killed."""
    bytes_sent: int = 0
    finished_at: int = 0
    """The round in which it last finished the run, whose total may have been raised since."""
    dropped: Counter[str] = field(default_factory=Counter)
    """How many updates it refused, by sender."""

    def refresh(self) -> list[Event]:
        events = list(self.reader.new())
        for event in events:
            self.bytes_sent += event.get("bytes_sent", 0)
            match event["event"]:
                case "start":
                    self.start, self.exit = event, None
                case "round":
                    self.last_round = event
                case "exit":
                    self.exit = event
                    self.finished_at = self.round if event["state"] == "finished" else self.finished_at
                case "dropped":
                    self.dropped[event["sender"]] += 1
        return events

    @property
    def round(self) -> int:
        return int(self.last_round.get("round", 0))

    @property
    def metrics(self) -> dict[str, float | None]:
        return dict(self.last_round.get("metrics", {}))

    @property
    def honest(self) -> bool:
        return not self.start.get("faulty", False)

    def state(self, running: bool, rounds: int) -> str:
        """`running`, `finished`, `stopped`, `failed`, `dead` or `not started`."""
        if running:
            return "running"
        if self.exit is None:
            return "dead" if self.start else "not started"
        return "stopped" if self.exit["state"] == "finished" and self.round < rounds else str(self.exit["state"])
