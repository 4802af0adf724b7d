"""Times how real daemons, with the default timeouts, get over a death, a freeze and a slow node."""

import signal
import time
from contextlib import AbstractContextManager
from itertools import pairwise

import psutil
from harness import markdown, rounds_until, running

from covey.methods.base import Method, Site
from covey.node.storage.run_folder import RunFolder

NODES = 5
TRIALS = 3


class Paced(Method):
    """Training is a sleep, so that the nodes do not compete for cores and a slow one frees none."""

    slowness: float = 1.0

    def train(self, site: Site) -> dict[str, float]:
        time.sleep(0.1 * (self.slowness if site.name == "0" else 1))
        return {}


def paced(options: str) -> AbstractContextManager[tuple[RunFolder, psutil.Process]]:
    return running("--method", f"{__file__}:Paced", *f"--nodes {NODES} --set classify.samples=50 {options}".split())


def longest_gap(mode: str, number: signal.Signals) -> float:
    """The longest time between two rounds of a bystander, when the leader or a neighbour gets this signal."""
    with paced(f"--mode {mode}") as (run, _):
        last = rounds_until(run, "4", 5)[-1]
        victim = last["leader"] or "0"
        run.node(victim).signal(number)
        rounds = rounds_until(run, "3" if victim == "4" else "4", last["round"] + 10)
        return max(later["time"] - earlier["time"] for earlier, later in pairwise(rounds))


def async_pace(slowness: int) -> float:
    with paced(f"--mode async --set paced.slowness={slowness}") as (run, _):
        rounds = rounds_until(run, "4", 50)
        return (len(rounds) - 1) / (rounds[-1]["time"] - rounds[0]["time"])


if __name__ == "__main__":
    rows = [["What happens", "To a gossip neighbour", "To the leader"]]
    for number in (signal.SIGKILL, signal.SIGSTOP):
        gaps = [max(longest_gap(mode, number) for _ in range(TRIALS)) for mode in ("gossip", "leader")]
        rows.append([number.name, *(f"{gap:.2f} s" for gap in gaps)])
    print(markdown(rows))
    print(f"async, one node ten times slower: the others keep {async_pace(10) / async_pace(1):.0%} of their speed")
