"""The tables of docs/compression.md, through real daemons.

python benchmarks/compression.py accuracy OUT [--uci-har PATH]   given the same folder again, it goes on
python benchmarks/compression.py link                            needs root, for two network namespaces of its own
"""

import argparse
import shlex
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

from harness import markdown

from covey.evaluation.comparison.sweep import compare
from covey.node.storage.events import EventReader
from covey.node.storage.run_folder import RunFolder

HERE = Path(__file__).resolve().parent
SETTINGS = ("none", "int8", "topk:0.4", "bf16")
SEEDS = 3
STUDY = {"nodes": 10, "split": "dirichlet:0.5", "rounds": 20, "epochs": 1, "optimiser.schedule": "cosine"}
PATIENT = {"network.timeout": 120, "checkpoint.every": 600}
CASES = {
    "`fedavg`, gossip": ("fedavg", {}),
    "`fedavg`, leader": ("fedavg", {"mode": "leader"}),
    "`trust`, gossip": ("trust", {}),
    "`fedavg`, ring": ("fedavg", {"topology": "ring"}),
}
LINE_RATE = 100e6
BALLAST = 5_000_000
ROUNDS = 8
SHAPER = f"root tbf rate {LINE_RATE:.0f}bit burst 32k latency 20ms"
SERVE = f'import socket; socket.create_server(("{{ip}}", 7000)).accept()[0].sendall(bytes({4 * BALLAST}))'
PULL = (
    'import socket, time; began = time.time(); socket.create_connection(("{ip}", 7000)).makefile("rb").read(); '
    "print(time.time() - began)"
)


def accuracy(out: Path, data: str) -> None:
    """Each compressed cell is the accuracy, and how many times fewer bytes were sent."""

    def measure(method: str, settings: dict[str, str]) -> tuple[str, float]:
        folder = out / "-".join([method, *settings.values()]).replace(":", "-")
        (row,) = compare(None, STUDY | PATIENT | settings | {"data": data}, method, SEEDS, [], folder)
        return f"{100 * row['mean']['accuracy']:.1f} ± {100 * row['sd']['accuracy']:.1f}", row["mean"]["bytes"]

    table = [["", "Lossless", *(f"`{setting}`" for setting in SETTINGS[1:])]]
    table.append(["training alone", measure("local", {})[0], *[""] * len(SETTINGS[1:])])
    for case, (method, settings) in CASES.items():
        (exact, whole), *others = (measure(method, settings | {"compress": setting}) for setting in SETTINGS)
        table.append([case, exact, *(f"{score} ({whole / sent:.1f}x)" for score, sent in others)])
    print(markdown(table))


@contextmanager
def _two_hosts(congestion: str | None) -> Iterator[Any]:
    sys.path.insert(0, str(HERE.parent / "tests"))
    from support.hosts import Lan

    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, closing(Lan(Path(scratch), ["a", "b"])) as lan:
        lan["b"].run(f"tc qdisc add dev eth0 {SHAPER}")
        lan.switch.run(f"tc qdisc add dev to-b {SHAPER}")
        for host in lan if congestion else ():
            host.run(f"sysctl -w net.ipv4.tcp_congestion_control={shlex.quote(congestion)}")
        yield lan


def _bare_transfer(lan: Any, at_once: bool) -> float:
    """The seconds that plain TCP takes for a model's bytes each way."""
    pulls = []
    for host, other in permutations(lan):
        host.start(f"exec {sys.executable} -c '{SERVE.format(ip=host.ip)}'")
        host.await_port(7000)
        pulls.append(partial(other.run, f"{sys.executable} -c '{PULL.format(ip=host.ip)}'"))
    with ThreadPoolExecutor(2 if at_once else 1) as pool:
        return (max if at_once else sum)(map(float, pool.map(lambda pull: pull(), pulls)))


def _round(lan: Any, mode: str, setting: str) -> tuple[float, float]:
    """Its seconds and each node's bytes, leaving out the first round, with the start, and the last, with the files."""
    run = RunFolder(lan.folder / f"{mode}-{setting}")
    lan["a"].run(
        f"covey init {run.path} --hosts a={lan['a'].ip},b={lan['b'].ip} --method fedavg --mode {mode} --threads 1 "
        f"--compress {setting} --rounds {ROUNDS} --epochs 1 --set toy.ballast={BALLAST} --set checkpoint.every=600 "
        f"--task {HERE.parent}/tests/support/gated_task.py:Gated --set leader.voters=a"
    )
    nodes = [host.start(f"exec covey node {run.path} --name {host.name}") for host in lan]
    if any(node.wait() for node in nodes):
        sys.exit(f"a node failed in {mode} mode with {setting}")
    rounds = [event for event in EventReader(run.node("b").events).new() if event["event"] == "round"]
    return (rounds[-2]["time"] - rounds[0]["time"]) / (ROUNDS - 2), rounds[1]["bytes_sent"]


def link(modes: list[str], settings: list[str], congestion: str | None) -> None:
    table = [["Mode", "`--compress`", "MB each way", "Round, s", "Of the line rate"]]
    for mode in modes:
        turns = 2 if mode == "leader" else 1  # gossip uses both directions at once
        with _two_hosts(congestion) as lan:
            rows = {"bare TCP": (_bare_transfer(lan, turns == 1), 4.0 * BALLAST)}
            rows |= {f"`{setting}`": _round(lan, mode, setting) for setting in settings}
        for name, (seconds, sent) in rows.items():
            share = 8 * sent * turns / seconds / LINE_RATE
            table.append([mode, name, f"{sent / 1e6:.1f}", f"{seconds:.2f}", f"{share:.0%}"])
    print(markdown(table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tables = parser.add_subparsers(dest="table", required=True)
    scores = tables.add_parser("accuracy")
    scores.add_argument("out", type=Path)
    scores.add_argument("--uci-har", metavar="PATH", help="a local copy, in place of the download")
    rates = tables.add_parser("link")
    rates.add_argument("--modes", nargs="+", default=["gossip", "leader"])
    rates.add_argument("--compress", nargs="+", default=SETTINGS)
    rates.add_argument("--congestion", metavar="NAME", help="TCP's congestion control, in place of the system's")
    arguments = parser.parse_args()
    if arguments.table == "link":
        link(arguments.modes, arguments.compress, arguments.congestion)
    else:
        accuracy(arguments.out, ":".join(filter(None, ["uci-har", arguments.uci_har])))


if __name__ == "__main__":
    main()
