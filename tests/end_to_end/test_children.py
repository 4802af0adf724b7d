"""Trainers that start processes of their own."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from covey.node.storage.run_folder import NodeFolder
from support.clusters import Environment, addresses, stand_in_for_ssh
from support.processes import TOY, is_gone, wait_for, with_little_patience

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows another process's limits")

TASKS = Path(TOY).with_name("parent_task.py")


@pytest.fixture
def children(workplace):
    """A function that waits until the trainer has started so many, and returns their ids."""
    known = []

    def started(count):
        workplace.wait_for(lambda: len(list(workplace.folder.rglob("child-*"))) == count, "children")
        known.extend(psutil.Process(int(path.name[6:])) for path in workplace.folder.rglob("child-*"))
        return [child.pid for child in known]

    yield started
    for child in known:
        with suppress(psutil.NoSuchProcess):
            child.kill()


def start(workplace, task, options="", first=None):
    small = "--nodes 3 --rounds 4 --epochs 1 --method fedavg --out run"
    return workplace.start(f"run {small} {options}", "--task", f"{TASKS}:{task}", first=first)


def await_end(pids):
    wait_for(lambda: all(map(is_gone, pids)), "the children to end")


def test_a_trainer_can_end_its_children_and_that_does_not_stop_its_daemon(workplace):
    start(workplace, "Healthy", "--nodes 2").wait()


def test_a_node_that_is_stuck_in_its_children_fails_and_takes_them_along(workplace, children):
    workplace.hold(0, 3)
    launcher = start(workplace, "Waiting", "--set network.timeout=1", first=with_little_patience)
    pids = children(3)
    launcher.wait(3)
    assert all(map(is_gone, pids))


def test_a_worker_holds_nothing_of_its_daemon_and_ends_when_all_are_killed(workplace, children):
    workplace.hold(0, 2)
    launcher = start(workplace, "Waiting", "--nodes 1")
    pids, daemon = children(3), workplace.pid(0)
    held = {str(link.readlink()) for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()}
    launchers = {str(link.readlink()) for link in Path(f"/proc/{launcher.pid}/fd").iterdir() if int(link.name) > 2}
    listening = {
        str(Path(f"/proc/{daemon}/fd/{each.fd}").readlink())
        for each in psutil.net_connections("unix")
        if each.pid == daemon and each.laddr
    }
    assert listening and held.isdisjoint(listening)
    assert str(workplace.run().node("0").path / "pid") not in held
    assert len({name for name in launchers - held if name.startswith("pipe:")}) >= 2
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (launcher.pid, daemon):
            os.kill(pid, number)
    await_end(pids)


def test_the_children_of_a_daemon_started_by_hand_end_when_it_is_killed(workplace, children):
    workplace(f"init run --method fedavg --hosts {addresses(1)[0]}", "--task", f"{TASKS}:Waiting")
    workplace.hold(0, 2)
    node = workplace.start("node run --name 0")
    pids = children(3)
    os.kill(node.pid, signal.SIGKILL)
    await_end(pids)


@pytest.mark.slow
def test_the_children_of_a_daemon_started_over_ssh_end_when_it_is_killed(workplace, children):
    program, (home,) = stand_in_for_ssh(workplace.folder, "one")
    (home / "hold-a-2").touch()
    hosts, ssh = f"a={addresses(1)[0]} via one", Environment({"COVEY_SSH": program})
    operator = workplace.start("run --method fedavg --out run --hosts", hosts, "--task", f"{TASKS}:Waiting", first=ssh)
    pids = children(3)
    NodeFolder("a", next(home.rglob("pid")).parent).signal(signal.SIGKILL)
    await_end(pids)
    operator.wait(1)


@pytest.mark.parametrize(("task", "count"), [("Waiting", 3), ("Checking", 1)])
def test_ctrl_c_stops_a_run_with_checkpoints_though_it_reaches_the_children_too(workplace, children, task, count):
    workplace.hold(0, 3)
    launcher = start(workplace, task, "--nodes 2", first=os.setsid)
    pids = children(count)
    os.killpg(launcher.pid, signal.SIGINT)
    launcher.wait(130)
    assert [node["state"] for node in workplace.summary()["nodes"].values()] == ["stopped", "stopped"]
    assert list(workplace.run().node("0").path.glob("checkpoint-*"))
    assert all(map(is_gone, pids))
