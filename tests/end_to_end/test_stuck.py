"""Real daemons whose trainers hang, with the watchdog's limits cut to seconds."""

import os
import signal
import sys

import psutil
import pytest

from support.clusters import init
from support.processes import PATIENCE, TOY, is_gone, wait_for, with_little_patience
from support.stops import only_a_stop_ends_a_silent_daemon

QUICK = "--set network.timeout=1"


def start(workplace, options):
    return workplace.toy(f"{QUICK} {options}", first=with_little_patience)


def check_where(workplace, node):
    stuck = workplace.events(node, "stuck")[-1]
    assert stuck["at"].startswith("gated_task.py, line ") and stuck["at"].endswith("in wait_at")
    assert "gated_task.py" in stuck["stack"].splitlines()[0]
    assert stuck["at"] in workplace.events(node, "exit")[-1]["reason"]
    assert "--set network.timeout=" in workplace.events(node, "exit")[-1]["reason"]
    return stuck


@pytest.mark.parametrize(
    ("options", "gate", "job"),
    [
        ("--mode gossip", 3, "train"),
        pytest.param("--mode async", "scoring 2", "score", marks=pytest.mark.slow),
        (f"--mode leader --method {TOY}:Hesitant --set network.deadline=2", "combining 3", "combine"),
        pytest.param("--mode leader", 1, "train", marks=pytest.mark.slow),
        pytest.param("--set toy.hold_by=spinning", 3, "train", marks=pytest.mark.slow),
    ],
)
def test_the_others_finish_and_a_stuck_node_fails_saying_where_and_can_be_resumed(workplace, options, gate, job):
    workplace.hold(0, gate)
    start(workplace, options).wait(3)
    assert [node["state"] for node in workplace.summary()["nodes"].values()] == ["failed", "finished", "finished"]
    stuck, done = check_where(workplace, 0), len(workplace.events(0))
    assert (stuck["job"], stuck["round"]) == (job, done + 1)
    assert list(workplace.run().node("0").path.glob("checkpoint-*"))
    workplace.release()
    workplace.start("resume run").process.join(PATIENCE)
    assert {node["state"] for node in workplace.summary()["nodes"].values()} == {"finished"}


def test_a_node_that_comes_unstuck_rejoins(workplace):
    workplace.hold(0, 3)
    launcher = start(workplace, "--rounds 100000 --set toy.seconds=0.02")
    workplace.until(0, kind="stuck")
    workplace.until_mixed("12")
    assert "its trainer is stuck at gated_task.py" in workplace("status run").out
    workplace.release()
    workplace.until_mixed("012")
    assert workplace.events(0, "unstuck")
    workplace("stop run")
    launcher.wait(130)


def test_a_run_in_which_every_trainer_is_stuck_fails(workplace):
    for node in "01":
        workplace.hold(node, 2)
    start(workplace, "--nodes 2 --set network.give_up=1").wait(1)
    for node in "01":
        check_where(workplace, node)


def test_the_launcher_ends_a_daemon_that_is_stuck_with_the_interpreter_lock(workplace):
    workplace.hold(0, 3)
    start(workplace, "--set toy.hold_by=locking").wait(3)
    check_where(workplace, 0)
    assert workplace.summary()["nodes"]["0"]["state"] == "failed"


@pytest.mark.parametrize("by_command", [True, False], ids=["covey stop", "Ctrl-C"])
def test_a_stop_says_whom_it_waits_for_and_that_a_daemon_which_keeps_the_lock_was_killed(workplace, by_command):
    workplace.hold(0, 3)
    options = f"{QUICK} --nodes 2 --set toy.hold_by=locking"
    command = launcher = workplace.toy(options, first=only_a_stop_ends_a_silent_daemon)
    workplace.until(1, lambda event: not event["alive"], kind="peer")
    if by_command:
        command = workplace("stop run", first=only_a_stop_ends_a_silent_daemon)
        assert "stopped 1 node, and 1 failed" in command.out
    else:
        os.kill(launcher.pid, signal.SIGINT)
    launcher.wait(130)
    assert "waiting for node" in command.err
    assert "node 0 failed: its trainer is stuck at gated_task.py" in command.out + command.err
    assert [node["state"] for node in workplace.summary()["nodes"].values()] == ["failed", "stopped"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_daemon_started_by_hand_is_ended_if_it_keeps_the_lock_but_not_if_it_is_frozen(workplace):
    init(workplace, 1, f"{QUICK} --rounds 100000 --set toy.seconds=0.02 --set toy.hold_by=locking")
    node = workplace.start("node run --name 0", first=with_little_patience)
    workplace.until(0)
    daemon = psutil.Process(node.pid)
    (supervisor,) = daemon.children()
    daemon.suspend()
    wait_for(lambda: pending_signals(node.pid) & 1 << signal.SIGUSR2 - 1, "the supervisor's signal")
    os.kill(node.pid, signal.SIGCONT)
    workplace.until_mixed("0")
    assert not workplace.events(0, "stuck")
    for training in range(len(workplace.events(0)) + 20, len(workplace.events(0)) + 500):
        workplace.hold(0, training)
    node.wait(-signal.SIGKILL)
    check_where(workplace, 0)
    wait_for(lambda: is_gone(supervisor.pid))


def pending_signals(pid):
    with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1], 16) for line in status if line.startswith("ShdPnd"))
