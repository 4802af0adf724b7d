"""Each node's numbers round by round, as a CSV file or TensorBoard logs."""

import importlib.util
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import missing_extra
from ..node.storage.events import RoundEvent
from ..node.storage.run_folder import file_name
from ..tasks.common.scoring.csv_columns import write_columns
from .record import Record

LABELS = ("run", "node", "honest", "round", "time", "leader", "bytes_sent")
TENSORBOARD_FILE = "events.out.tfevents.covey"
"""Always the same, so that a second export replaces the first."""

Row = dict[str, Any]


def _numbers(event: RoundEvent, separator: str) -> Row:
    metrics = {f"metrics{separator}{key}" if key in LABELS else key: value for key, value in event["metrics"].items()}
    parts = {"training": event["training"], "seconds": event["seconds"]}
    others = {f"{part}{separator}{key}": value for part, numbers in parts.items() for key, value in numbers.items()}
    return {"bytes_sent": event["bytes_sent"]} | metrics | others


def rows_of(record: Record) -> Iterator[Row]:
    for name, log in record.logs.items():
        for round, event in log.rounds.items():
            labels = (record.label, name, name not in record.faulty, round, event["time"], event["leader"])
            yield dict(zip(LABELS, labels, strict=False)) | _numbers(event, ".")


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    header = dict.fromkeys([*LABELS, *(key for row in rows for key in row)])
    write_columns(path, {key: [row.get(key) for row in rows] for key in header})


def check_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise missing_extra("--tensorboard", "tensorboard")


def tensorboard_files(record: Record) -> Iterator[tuple[Path, bytes]]:
    """Yield the path and content of a log for each node, and of one with the honest nodes' mean scores."""
    folder, times = Path(file_name(record.label)), dict[int, float]()
    for name, log in record.logs.items():
        times |= {round: event["time"] for round, event in log.rounds.items()}
        steps = [(round, event["time"], _numbers(event, "/")) for round, event in log.rounds.items()]
        yield folder / "nodes" / file_name(name) / TENSORBOARD_FILE, _tensorboard_log(steps)
    means = [(round, times[round], {key: mean}) for key in record.metrics for round, mean in record.mean(key).items()]
    yield folder / "mean" / TENSORBOARD_FILE, _tensorboard_log(sorted(means, key=lambda step: step[0]))


def _tensorboard_log(steps: Sequence[tuple[int, float, Row]]) -> bytes:
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    content = io.BytesIO()
    writer = RecordWriter(content)
    writer.write(event_pb2.Event(file_version="brain.Event:2").SerializeToString())
    for round, time, numbers in steps:
        values = [{"tag": tag, "simple_value": value} for tag, value in numbers.items() if value is not None]
        writer.write(event_pb2.Event(step=round, wall_time=time, summary={"value": values}).SerializeToString())
    return content.getvalue()
