"""Times how real daemons, with the default timeouts, get over a death, a freeze and a slow node."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from covey.methods.base import Method, Site
from covey.node.events import Event, EventReader
from covey.node.run_folder import RunFolder

NODES = 5
TRIALS = 3


class Paced(Method):
    """Training is a sleep, so that the nodes do not compete for cores and a slow one frees none."""

    slowness: float = 1.0

    def train(self, site: Site) -> dict[str, float]:
        time.sleep(0.1 * (self.slowness if site.name == "0" else 1))
        return {}


@contextmanager
def running(options: str) -> Iterator[RunFolder]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "covey.launch", "run", *f"--nodes {NODES} --rounds 10000 {options}".split()]
        command += ["--method", f"{__file__}:Paced", "--set", "classify.samples=50", "--out", f"{scratch}/run"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
            try:
                yield RunFolder(Path(scratch, "run"))
            finally:
                launcher.terminate()


def rounds_until(run: RunFolder, name: str, condition: Callable[[Event], bool]) -> list[Event]:
    reader, rounds, deadline = EventReader(run.node(name).events), [], time.time() + 120
    while not rounds or not condition(rounds[-1]):
        if time.time() > deadline:
            sys.exit(f"node {name} made no progress")
        time.sleep(0.05)
        rounds += [event for event in reader.new() if event["event"] == "round"]
    return rounds


def longest_gap(mode: str, number: signal.Signals) -> float:
    """The longest time between two rounds of a bystander, when the leader or a neighbour gets this signal."""
    with running(f"--mode {mode}") as run:
        last = rounds_until(run, "4", lambda event: event["round"] >= 5)[-1]
        victim = last["leader"] or "0"
        os.kill(run.node(victim).pid(), number)
        rounds = rounds_until(run, "3" if victim == "4" else "4", lambda event: event["round"] >= last["round"] + 10)
        return max(later["time"] - earlier["time"] for earlier, later in pairwise(rounds))


def async_pace(slowness: int) -> float:
    with running(f"--mode async --set paced.slowness={slowness}") as run:
        rounds = rounds_until(run, "4", lambda event: event["round"] >= 50)
        return (len(rounds) - 1) / (rounds[-1]["time"] - rounds[0]["time"])


if __name__ == "__main__":
    for mode in ("gossip", "leader"):
        for number in (signal.SIGKILL, signal.SIGSTOP):
            gap = max(longest_gap(mode, number) for _ in range(TRIALS))
            print(f"{mode}, {number.name}: rounds go on after at most {gap:.2f} s", flush=True)
    print(f"async, one node ten times slower: the others keep {async_pace(10) / async_pace(1):.0%} of their speed")
