"""Runs methods by settings by seeds, and tabulates them. Given the same folder again, it goes on where it stopped."""

import csv
import io
import itertools
import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import stdev
from typing import Any

from ...errors import CoveyError, InputError
from ...node.config.file import load_config, locating
from ...node.control.progress import format_metrics, format_score, mean_of
from ...node.control.status import format_bytes
from ...node.deploy.registry import launcher_for
from ...node.files import read_file, read_json, write_file, write_json
from ...node.storage.events import NodeState
from ...node.storage.run_folder import RunFolder
from ...text import cell, columns, printable
from ..curves import NodeLog, converged_at, declared_direction, guessed_direction, mean_curve
from ..diagnosis import RunWarning, failure_in, run_warning
from ..summary import Summary, exit_status, has_finished, summarise, verdict, write_summary
from . import unseen
from .trials import Trial, check_trials, config_to_start, parse_axes, plan_trials

FORMAT = 2
MIGRATIONS = {1: lambda rows: [row | {"warnings": []} for row in rows]}
INDEX = "comparison.json"

Row = dict[str, Any]


def _complete(trial: Trial, run: RunFolder) -> Summary:
    """Start, resume or reuse the trial's run, and return its summary. Raises `CoveyError` if it does not finish."""
    if run.summary_file.exists() and has_finished(stored := json.loads(read_file(run.summary_file))):
        return dict(stored if "warnings" in stored else stored | summarise(run))
    launcher = launcher_for(trial.config)(run)
    if run.roster_file.exists():
        launcher.stop_detached()
    if run.roster_file.exists() and any(
        node["state"] in (NodeState.DEAD, NodeState.FAILED) for node in summarise(run)["nodes"].values()
    ):
        # A node that crashed would skip rounds on resuming, and the budgets would no longer be equal.
        run.path.rename(run.path.with_name(f"{run.path.name}-crashed-{time.time_ns()}"))
    if run.roster_file.exists():
        interrupted = launcher.resume(quiet=True)
    else:
        interrupted = launcher.start(config_to_start(trial), quiet=True, graph=trial.graph)
    summary = write_summary(run)
    if exit_status(summary, interrupted) == 130:
        raise KeyboardInterrupt
    if not has_finished(summary):
        raise CoveyError(f"{run.path} did not finish; give the same command again to redo it and go on")
    return summary


def _measure(run: RunFolder, summary: Summary) -> tuple[Row, list[RunWarning]]:
    """Return a run's figures and its warnings. A run that learned nothing has no scores."""
    if not summary["metrics"]:
        raise InputError(f"{run.path} has no honest node with a score, so there is nothing to compare")
    metric, warnings = next(iter(summary["metrics"])), list(summary["warnings"])
    logs = [NodeLog.read(run, name) for name in summary["counted"]]
    if (higher := declared_direction(logs[0].start, metric)) is None:
        higher = guessed_direction(metric)
        guess = f"`worst node` and `rounds to converge` guess from its name that {'higher' if higher else 'lower'} is"
        unsaid = f"the task's `higher_is_better` does not say which way {metric} is better"
        warnings.append(run_warning("direction", f"{unsaid}; {guess}"))
    scores = [summary["nodes"][name]["metrics"].get(metric) for name in summary["counted"]]
    numbers = [score for score in scores if score is not None]
    worst_is_blank = None in scores and any(warning["kind"] == "diverged" for warning in warnings)
    figures = {
        **summary["metrics"],
        **{f"privacy.{key}": value for key, value in summary.get("privacy", {}).items() if isinstance(value, float)},
        "worst node": None if worst_is_blank else (min if higher else max)(numbers, default=None),
        "node spread": summary["spread"].get(metric),
        "rounds to converge": converged_at(mean_curve(logs, metric), metric, higher),
    }
    costs = {
        "bytes": sum(node["bytes_sent"] for node in summary["nodes"].values()),
        "seconds": max(log.seconds for log in logs),
    }
    return (dict.fromkeys(figures) if failure_in(warnings) else figures) | costs, warnings


def _tabulate(labels: dict[str, str], measured: Mapping[str, Row], warnings: list[Row]) -> Row:
    keys = dict.fromkeys(key for row in measured.values() for key in row)
    series = {key: [row.get(key) for row in measured.values()] for key in keys}
    whole: dict[str, Any] = {key: values for key, values in series.items() if None not in values}
    return {
        "labels": labels,
        "runs": list(measured),
        "mean": {key: mean_of(whole[key]) if key in whole else None for key in series},
        "sd": {key: stdev(whole[key]) if key in whole and len(measured) > 1 else None for key in series},
        "warnings": warnings,
    }


def compare(
    file: Path | None,
    given: Mapping[str, Any],
    methods: str,
    seeds: int,
    varied: Sequence[str],
    out: Path,
    hold_out: str | None = None,
) -> list[Row]:
    """Run every trial that is not yet finished in `out`, and return a row for each method and setting."""
    if "method" in given:
        raise InputError("name the methods to compare with --methods, as in --methods local,fedavg")
    axes = parse_axes(varied) | {"method": list(dict.fromkeys(map(str.strip, methods.split(","))))}
    if hold_out is not None:
        axes = {unseen.AXIS: unseen.sites_to_hold_out(load_config(file, given), hold_out)} | axes
    trials = plan_trials(file, given, axes, seeds)
    if not (out / INDEX).exists():
        RunFolder(out).check_unused()
    with locating(file, given):
        trials = check_trials(trials, out)
    out.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    if not (out / INDEX).exists():
        _save(out, rows)
    done = itertools.count(1)
    for labels, group in itertools.groupby(trials, lambda trial: trial.labels):
        measured, warnings = {}, list[Row]()
        for trial in group:
            run = RunFolder(out / trial.folder)
            summary = _complete(trial, run)
            if trial.held_out is not None:
                summary = unseen.scored_on(trial.held_out, run, summary)
            measured[trial.folder], own_warnings = _measure(run, summary)
            if trial.follows_older and json.loads(read_file(run.summary_file))["format"] > 1:
                own_warnings.append(
                    run_warning("older", "other runs here are of Covey 0.1.0, which may split and scale otherwise")
                )
            warnings += [{**each, "seed": trial.config.seed} for each in own_warnings]
            about = f"{' '.join(labels.values())} seed {trial.config.seed}: {format_metrics(summary['metrics'])}"
            print(printable(f"{next(done)}/{len(trials)} {about}"), file=sys.stderr, flush=True)
        rows.append(_tabulate(labels, measured, warnings))
        _save(out, rows)
    return rows


def _save(out: Path, rows: list[Row]) -> None:
    write_json(out / INDEX, FORMAT, rows=rows)
    flat = [
        {key: cell(label) for key, label in row["labels"].items()}
        | {"seeds": len(row["runs"])}
        | {cell(key + suffix): row[part][key] for key in row["mean"] for part, suffix in (("mean", ""), ("sd", " sd"))}
        | {"warnings": cell(" ".join(dict.fromkeys(warning["kind"] for warning in row["warnings"])))}
        for row in rows
    ]
    table = io.StringIO()
    writer = csv.DictWriter(table, list(dict.fromkeys(key for row in flat for key in row)))
    writer.writeheader()
    writer.writerows(flat)
    write_file(out / "comparison.csv", table.getvalue())


def read_comparison(folder: Path) -> list[Row]:
    """Return the rows that `compare` stored in a folder."""
    return list(read_json(folder / INDEX, FORMAT, "rows", migrations=MIGRATIONS))


def table_of(rows: Sequence[Row]) -> list[list[str]]:
    """Return a header and a line for each row: means over the seeds, and the scores' standard deviations."""
    headline = next(iter(rows[0]["mean"]))
    privacy = [f"privacy.{key}" for key in ("sia_accuracy", "eod") if f"privacy.{key}" in rows[0]["mean"]]
    keys = [headline, *privacy, "worst node", "node spread", "rounds to converge", "bytes", "seconds"]

    def shown(row: Row, key: str) -> str:
        mean, sd = row["mean"].get(key), row["sd"].get(key)
        if mean is None:
            return "-"
        if key in ("bytes", "seconds", "rounds to converge"):
            return format_bytes(mean) if key == "bytes" else f"{mean:.1f}"
        return format_score(mean) + (f" ± {format_score(sd)}" if sd is not None and key in (headline, *privacy) else "")

    return [
        [*rows[0]["labels"], *keys],
        *([*row["labels"].values(), *(shown(row, key) for key in keys)] for row in rows),
    ]


def warnings_of(rows: Sequence[Row]) -> list[str]:
    """Return each warning once, after the runs that it is about, unless it is about them all."""
    places: dict[str, list[str]] = {}
    for row in rows:
        for warning in row["warnings"]:
            places.setdefault(warning["text"], []).append(f"{' '.join(row['labels'].values())} seed {warning['seed']}")
    runs = sum(len(row["runs"]) for row in rows)
    return [text if len(where) == runs else f"{', '.join(where)}: {text}" for text, where in places.items()]


def format_comparison(rows: Sequence[Row]) -> str:
    """Format the rows as a table, followed by their warnings."""
    return "\n".join([columns(table_of(rows)), *(printable(f"warning: {text}") for text in warnings_of(rows))])


def exit_status_of(rows: Sequence[Row]) -> int:
    """Return the exit status that the worst of the runs would have given by itself."""
    return verdict({"warnings": [warning for row in rows for warning in row["warnings"]]})
