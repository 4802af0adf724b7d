"""How Covey grows: messages among 1,000 simulated nodes, 100 real daemons, and a leader's memory with 32 clients.

Name some of `messages`, `daemons` and `memory` to get only those tables.
"""

import math
import re
import sys
import time
from pathlib import Path

import psutil
from harness import markdown, pss, rounds_until, running

from covey.node.storage.events import EventReader
from covey.node.storage.run_folder import RunFolder

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.traffic import gossip_traffic, leader_traffic

FEW_SAMPLES = ["--split", "iid", "--set", "classify.samples=50"]
ARRANGEMENTS = {"ring": "--method fedavg --topology ring", "leader": "--method fedavg --mode leader"}
WARM_ROUNDS, COUNTED_NODE_ROUNDS = 3, 1000
BALLAST = 5_000_000
TOY = Path(__file__).parents[1] / "tests" / "support" / "gated_task.py"


def messages() -> list[list[str]]:
    sizes = (10, 100, 1000)
    counts = [
        {f"{mode} round on a ring": gossip_traffic(nodes, mode) for mode in ("gossip", "async")}
        | {f"leader: {part}": count for part, count in leader_traffic(nodes).items()}
        for nodes in sizes
    ]
    rows = [[part, *(f"{column[part]:.1f}" for column in counts)] for part in counts[0]]
    return [["Messages a node", *(f"{nodes:,} nodes" for nodes in sizes)], *rows]


def _await_round(run: RunFolder, nodes: int, round: int) -> float:
    """When the last node ended it."""
    return max(rounds_until(run, str(node), round)[round - 1]["time"] for node in range(nodes))


def _events(run: RunFolder, kind: str, until: float = math.inf) -> int:
    logs = (EventReader(path).new() for path in run.path.glob("nodes/*/events.jsonl"))
    return sum(event["event"] == kind and event["time"] <= until for log in logs for event in log)


def _work_so_far(run: RunFolder, launcher: psutil.Process) -> tuple[float, int]:
    """Processor seconds of the launcher and the daemons, and the rounds that these have ended."""
    seconds = sum(sum(process.cpu_times()[:2]) for process in (launcher, *launcher.children()))
    return seconds, _events(run, "round", time.time())


def daemons() -> list[list[str]]:
    rows = [["Daemons", "First round, s", "Memory, GB", "CPU a node and round, ms", "Times that of 10", "Suspicions"]]
    for arrangement, options in ARRANGEMENTS.items():
        costs = {}
        for nodes in (10, 100):
            began = time.time()
            with running("--nodes", str(nodes), *options.split(), *FEW_SAMPLES) as (run, launcher):
                first = _await_round(run, nodes, 1) - began
                _await_round(run, nodes, WARM_ROUNDS)
                seconds_before, rounds_before = _work_so_far(run, launcher)
                _await_round(run, nodes, WARM_ROUNDS + COUNTED_NODE_ROUNDS // nodes)
                seconds, rounds = _work_so_far(run, launcher)
                memory, suspicions = pss(launcher), _events(run, "peer")
            costs[nodes] = (seconds - seconds_before) / (rounds - rounds_before)
            figures = [f"{first:.1f}", f"{memory / 1e9:.2f}", f"{1000 * costs[nodes]:.1f}"]
            rows.append([f"{nodes}, {arrangement}", *figures, f"{costs[nodes] / costs[10]:.2f}", str(suspicions)])
    return rows


def _leaders_peak(clients: int, transport: str) -> float:
    """Its largest resident size in two rounds, in MB."""
    options = f"--nodes {clients + 1} --method fedavg --mode leader --transport {transport} --set leader.voters=0"
    with running(*options.split(), "--task", f"{TOY}:Gated", "--set", f"toy.ballast={BALLAST}") as (run, _):
        rounds_until(run, "0", 2)
        status = Path(f"/proc/{run.node('0').pid()}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def memory() -> list[list[str]]:
    sizes = (4, 32)
    rows = [[kind, *(f"{_leaders_peak(clients, kind):.0f}" for clients in sizes)] for kind in ("ipc", "tcp")]
    return [[f"A leader's peak with a {4 * BALLAST / 1e6:.0f} MB model, MB", *(f"{n} clients" for n in sizes)], *rows]


if __name__ == "__main__":
    tables = {table.__name__: table for table in (messages, daemons, memory)}
    for name in sys.argv[1:] or tables:
        print(markdown(tables[name]()), flush=True)
