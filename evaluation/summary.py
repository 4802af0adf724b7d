"""What a run came to: `summary.json`, the exit status and the closing lines."""

import json
from collections import Counter
from collections.abc import Collection
from statistics import pstdev
from typing import Any

from ..node.files import write_file
from ..node.progress import format_metrics, mean_metrics
from ..node.run_folder import RunFolder
from ..text import counted, printable
from ..topology.graph import listed

FORMAT = 1

Summary = dict[str, Any]


def over_nodes(scores: Collection[dict[str, float | None]]) -> Summary:
    """The `metrics` and `spread` of a summary: each score's mean and population standard deviation."""
    metrics = mean_metrics(scores)
    found: dict[str, list[Any]] = {key: [own[key] for own in scores if key in own] for key in metrics}
    return {"metrics": metrics, "spread": {key: pstdev(found[key]) for key in metrics if metrics[key] is not None}}


def summarise(run: RunFolder) -> Summary:
    """`metrics` is the mean over the honest nodes that finished or, until one has, over all the honest nodes."""
    rounds = run.config().rounds
    nodes: dict[str, dict[str, Any]] = {}
    for name in run.roster().roster.names:
        history = run.node(name).history()
        nodes[name] = {
            "state": history.state(history.exit is None and run.node(name).pid() is not None, rounds),
            "round": history.round,
            "missed_rounds": history.missed,
            "honest": history.honest,
            "metrics": history.metrics,
            "samples": history.start.get("samples"),
            "bytes_sent": history.bytes_sent,
            "dropped": dict(history.dropped),
        }
    honest = {name: node for name, node in nodes.items() if node["honest"] and node["metrics"]}
    kept = {name: node for name, node in honest.items() if node["state"] == "finished"} or honest
    scores = over_nodes([node["metrics"] for node in kept.values()])
    return {"format": FORMAT, "rounds": rounds, **scores, "counted": list(kept), "nodes": nodes}


def write_summary(run: RunFolder) -> Summary:
    summary = summarise(run)
    if run.config().audit and exit_status(summary, interrupted=False) in (0, 3):
        from .privacy import audit

        summary["privacy"] = audit(run)
    write_file(run.summary_file, json.dumps(summary, indent=2) + "\n")
    return summary


def exit_status(summary: Summary, interrupted: bool) -> int:
    states = {node["state"] for node in summary["nodes"].values()}
    if states == {"finished"}:
        return 0
    if interrupted or ("stopped" in states and "finished" not in states):
        return 130
    return 3 if "finished" in states else 1


def describe(run: RunFolder, summary: Summary, status: int) -> str:
    nodes, lines = summary["nodes"], []
    if summary["metrics"]:
        among = counted(len(summary["counted"]), "node")
        headline = next(iter(summary["metrics"]))
        values = [nodes[name]["metrics"].get(headline) for name in summary["counted"]]
        extent = f"; {headline} from {min(values):.4f} to {max(values):.4f}" if None not in values else ""
        lines.append(f"held-out {format_metrics(summary['metrics'])}  (mean of {among}{extent})")
    if "privacy" in summary:
        from .privacy import describe_audit

        lines += describe_audit(summary["privacy"])
    dropped = sum((Counter(node["dropped"]) for node in nodes.values()), Counter[str]())
    if honest := [name for name in dropped if name in nodes and nodes[name]["honest"]]:
        lines.append(f"updates from {listed(honest)} were dropped as unusable; if training diverged, lower --lr")
    if missed := [name for name, node in nodes.items() if node["missed_rounds"]]:
        most = max(nodes[name]["missed_rounds"] for name in missed)
        lines.append(f"{listed(missed)} missed up to {most} of the {summary['rounds']} rounds")
    for state in ("failed", "dead", "not started", "stopped"):
        if names := [name for name, node in nodes.items() if node["state"] == state]:
            lines.append(f"{state}: {'all nodes' if len(names) == len(nodes) else listed(names)}")
    lines.append(f"finished: {run.path}" if status == 0 else f"go on with: {run.resuming()}")
    return "\n".join(map(printable, lines))
