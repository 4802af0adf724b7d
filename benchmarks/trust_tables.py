"""Prints the tables of docs/trust.md from the folder that trust.py filled: python benchmarks/trust_tables.py OUT"""

import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from harness import markdown

from covey.evaluation.comparison.sweep import INDEX, Row, read_comparison
from covey.evaluation.curves import NodeLog, mean_curve
from covey.node.storage.run_folder import RunFolder

TITLES = {"har150": "UCI HAR, 150", "har": "UCI HAR, all", "watch": "watch", "mnist": "MNIST"}
METHODS = ("local", "fedavg", "murmura", "RightPeers", "trust")
GRAPHS = ("full-0.3", "full-0.5", "ring-0.3", "ring-0.5")

Table = list[list[str]]


def read(out: Path, study: str) -> list[Row]:
    return read_comparison(out / study) if (out / study / INDEX).exists() else []


def by_label(rows: Iterable[Row], key: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["labels"][key], []).append(row)
    return groups


def by_method(rows: Iterable[Row]) -> dict[str, Row]:
    return {row["labels"]["method"].rpartition(":")[2]: row for row in rows}


def points(row: Row) -> float:
    return float(100 * row["mean"]["accuracy"])


def shown(row: Row | None) -> str:
    return f"{points(row):.1f} ± {100 * row['sd']['accuracy']:.1f}" if row else "-"


def splits(out: Path) -> Table:
    table = [["Data", "Split", *METHODS, "trust less the best"]]
    for data, title in TITLES.items():
        settings = by_label(read(out, f"{data}-splits"), "split") | {"two groups": read(out, f"{data}-groups")}
        for split, rows in settings.items():
            if "trust" in (found := by_method(rows)):
                margin = points(found["trust"]) - max(points(row) for name, row in found.items() if name != "trust")
                table.append([title, split, *(shown(found.get(name)) for name in METHODS), f"{margin:+.1f}"])
    return table


def attacks(out: Path) -> Table:
    table: Table = []
    for data, title in TITLES.items():
        for graph in GRAPHS:
            if rows := read(out, f"{data}-{graph}"):
                absent, *attacked = rows
                kinds = [row["labels"]["attack"].partition(":")[0] for row in rows]
                table = table or [["Data", "Graph, share", *kinds]]
                changes = (f"{points(row) - points(absent):+.1f}" for row in attacked)
                table.append([title, graph.replace("-", ", "), shown(absent), *changes])
    return table


def rounds_to_80(folder: Path, row: Row) -> str:
    firsts = []
    for name in row["runs"]:
        run = RunFolder(folder / name)
        logs = [NodeLog.read(run, node.name) for node in (run.path / "nodes").iterdir()]
        firsts.append(min((round for round, score in mean_curve(logs, "accuracy").items() if score >= 0.8), default=0))
    return f"{fmean(firsts):.1f}" if all(firsts) else f"not in {firsts.count(0)} of {len(firsts)} runs"


def claims(out: Path) -> Table:
    table = [["Study", "Method", "Degradation", "Rounds to 80%", "Rounds to within 1 point of its best"]]
    for study in ("har150-splits", "har-splits", "murmura-rate"):
        found = by_label(read(out, study), "split")
        mild, strong = (by_method(found.get(f"dirichlet:{alpha}", [])) for alpha in (1.0, 0.1))
        for name in mild:
            row = strong[name]
            figures = f"{points(mild[name]) - points(row):+.1f}", rounds_to_80(out / study, row)
            table.append([study, name, *figures, f"{row['mean']['rounds to converge']:.1f}"])
    return table


def others(out: Path) -> Table:
    """Every row of the studies that have no table of their own, and the bytes of those with two groups."""
    table = [["Study", "Setting", "Accuracy", "MB sent"]]
    for folder in sorted(out.iterdir()):
        if not folder.name.endswith(("-splits", *GRAPHS)):
            for row in read(out, folder.name):
                setting = " ".join(Path(label).name for label in row["labels"].values())
                table.append([folder.name, setting, shown(row), f"{row['mean']['bytes'] / 1e6:.1f}"])
    return table


if __name__ == "__main__":
    tables = (build(Path(sys.argv[1])) for build in (splits, attacks, claims, others))
    print(*map(markdown, filter(None, tables)), sep="\n")
