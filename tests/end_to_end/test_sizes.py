"""Many real daemons, or large models, on one machine."""

import os
import signal
from collections import Counter

import psutil
import pytest

from covey.methods.base import Method

DAEMONS = 100


class BufferCount(Method):
    """A weighted mean that tells in how many places of the leader's memory the updates have lain."""

    def combine(self, site, updates):
        places = set()

        def note(update):
            places.add(update.weights.raw.data_ptr())
            return update

        outcome = super().combine(site, map(note, updates))
        outcome.judgements["0"] = {"buffers": len(places)}
        return outcome


@pytest.mark.parametrize("clients", [8, pytest.param(32, marks=pytest.mark.slow)])
def test_a_leader_takes_all_updates_through_a_few_buffers(workplace, clients):
    options = f"--nodes {clients + 1} --rounds 1 --mode leader --method {__file__}:BufferCount --set leader.voters=0"
    workplace.toy(f"{options} --set toy.ballast=100000 --set network.buffer_mb=0.1").wait()
    (event,) = workplace.events(0)
    assert len(event["used"]) == clients + 1
    assert event["judgements"]["0"]["buffers"] <= 4


@pytest.mark.slow
@pytest.mark.parametrize("arrangement", ["--topology ring", "--mode leader"])
def test_a_hundred_daemons_fit_in_three_gigabytes_and_none_is_suspected(workplace, arrangement):
    for node in range(DAEMONS):  # on a ring, one that is held does not keep those far from it from finishing
        workplace.hold(node, 3)
    launcher = workplace.toy(f"--nodes {DAEMONS} --rounds 3 {arrangement}")
    for node in range(DAEMONS):
        workplace.until(node)
    daemons = psutil.Process(launcher.pid).children()
    memory = sum(getattr(usage, "pss", usage.uss) for usage in map(psutil.Process.memory_full_info, daemons))
    workplace.release()
    launcher.wait()
    seen = Counter(kind for kind in ("round", "peer") for node in range(DAEMONS) for _ in workplace.events(node, kind))
    assert seen == {"round": 3 * DAEMONS}
    assert memory < 3e9


def test_large_models_cross_tcp_in_both_directions_at_once_and_each_only_once(workplace):
    floats = 2_500_000
    workplace.toy(f"--nodes 2 --rounds 3 --transport tcp --set toy.ballast={floats}").wait()
    rounds = [event for node in "01" for event in workplace.events(node)]
    assert [set(event["used"]) for event in rounds] == [{"0", "1"}] * 6
    assert max(event["bytes_sent"] for event in rounds) < 1.05 * 4 * floats


def test_large_models_cross_tcp_again_once_a_killed_node_is_back(workplace):
    launcher = workplace.toy(
        "--nodes 2 --rounds 100000 --transport tcp --set toy.ballast=500000 --set network.give_up=2"
    )
    workplace.until_mixed("01")
    os.kill(workplace.pid("1"), signal.SIGKILL)
    workplace.until_mixed("0")
    returned = workplace.start("node run --name 1")
    workplace.until_mixed("01")
    workplace("stop run")
    launcher.wait(130)
    returned.wait(130)
