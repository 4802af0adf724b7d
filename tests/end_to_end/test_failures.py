import json
import os
import resource
import signal
import sys

import numpy as np
import psutil
import pytest

from covey.errors import InputError
from support.clusters import init, start_nodes
from support.processes import TOY, die_at_the_file_size_limit, is_gone, wait_for

ENDLESS = "--rounds 100000 --set toy.seconds=0.02"


def stop(workplace, launcher):
    workplace("stop run")
    launcher.wait(130)


@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
def test_a_killed_node_is_passed_over_and_comes_back_to_the_current_round(workplace, mode):
    # With this timeout, only noticing the closed connection can let the run go on.
    launcher = workplace.toy(f"{ENDLESS} --mode {mode} --set network.timeout=1000 --set checkpoint.every=0")
    victim = workplace.until(1, lambda event: event["round"] == 3)["leader"] or "0"
    survivors = sorted(set("012") - {victim})
    assert "already running" in workplace(f"node run --name {victim}", status=2).err
    os.kill(workplace.pid(victim), signal.SIGKILL)
    alone_at = workplace.until_mixed(survivors)["round"]
    status = json.loads(workplace("status run --json").out)["nodes"]
    assert [status[name]["state"] for name in (victim, *survivors)] == ["dead", "running", "running"]
    workplace.until(survivors[0], lambda event: event["round"] > alone_at + 5)
    done_before = len(workplace.events(victim))
    returned = workplace.start(f"node run --name {victim}")
    workplace.until_mixed("012")
    assert wait_for(lambda: workplace.events(victim)[done_before:])[0]["round"] > alone_at
    stop(workplace, launcher)
    returned.wait(130)
    rounds = [event["round"] for event in workplace.events(survivors[0])]
    assert rounds == list(range(1, len(rounds) + 1))


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_a_frozen_node_is_passed_over_and_rejoins(workplace, mode):
    launcher = workplace.toy(f"{ENDLESS} --mode {mode} --set network.timeout=1")
    victim = workplace.until(1, lambda event: event["round"] == 2)["leader"] or "0"
    survivors = sorted(set("012") - {victim})
    pid = workplace.pid(victim)
    os.kill(pid, signal.SIGSTOP)
    workplace.until_mixed(survivors)
    os.kill(pid, signal.SIGCONT)
    workplace.until_mixed("012")
    stop(workplace, launcher)


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_after_every_process_is_killed_at_once_resume_finishes_the_run(workplace, mode):
    workplace.hold(1, 4)
    launcher = workplace.toy(f"--mode {mode} --set checkpoint.every=0")
    workplace.await_hold()
    pids = [launcher.pid, *(workplace.pid(node) for node in "012")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    wait_for(lambda: all(map(is_gone, pids)))
    workplace.release()
    workplace("resume run")
    assert len(set(workplace.models().values())) == 1


def test_a_finished_run_goes_on_with_more_rounds_as_if_it_had_had_them(workplace):
    options = "--set optimiser.name=adam --lr 0.01 --set gossip.redraw_every=1 --topology ring --nodes 5"
    straight = workplace.toy(options, out="straight")
    workplace.toy(f"{options} --rounds 3").wait()
    assert "give --rounds 3 or more" in workplace("resume run --rounds 2", status=2).err
    workplace("resume run --rounds 6")
    straight.wait()
    assert workplace.models() == workplace.models("straight")
    assert len({frozenset(event["used"]) for node in "01234" for event in workplace.events(node)}) > 5


def test_a_corrupt_checkpoint_falls_back_to_the_one_before(workplace):
    workplace.toy("--set checkpoint.every=0").wait()
    for node in "012":
        newest = max(workplace.run().node(node).path.glob("checkpoint-*"))
        newest.write_bytes(newest.read_bytes()[:-9] + b"corrupted")
    assert "is damaged (its checksum does not match)" in workplace("resume run --rounds 8").err
    assert [event["round"] for event in workplace.events(0)] == [1, 2, 3, 4, 5, 6, 6, 7, 8]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux sets another process's limits")
def test_a_kill_in_the_middle_of_a_write_leaves_the_last_checkpoint_usable(workplace):
    workplace.hold(0, 4)
    options = "--nodes 1 --set checkpoint.every=0 --set toy.ballast=100000"
    launcher, folder = workplace.toy(options, first=die_at_the_file_size_limit), workplace.run().node("0").path
    workplace.wait_for((folder / "checkpoint-000003.safetensors").exists, "third checkpoint")
    psutil.Process(workplace.pid(0)).rlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    workplace.release()
    assert f"killed by signal {signal.SIGXFSZ:d}" in launcher.wait(1).err
    assert set(folder.glob(".*")) - {folder / ".stacks.partial"}
    before = len(workplace.events(0))
    assert "damaged" not in workplace("resume run").err
    assert [event["round"] for event in workplace.events(0)[before:]] == [4, 5, 6]
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_one_then_several_then_all_nodes_restart_and_each_exit_says_why(workplace, mode):
    init(workplace, 3, f"{ENDLESS} --mode {mode}")
    nodes = dict(zip("012", start_nodes(workplace, "012"), strict=True))
    for names in ("0", "01", "012"):
        workplace.until_mixed("012")
        for name in names:
            nodes[name].process.terminate()
        for name in names:
            nodes[name].wait(130)
        reached = max(event["round"] for name in names for event in workplace.events(name) or [{"round": 0}])
        nodes |= zip(names, start_nodes(workplace, names), strict=True)
    assert workplace.until_mixed("012")["round"] >= reached
    exits = [[event["state"] for event in workplace.events(name, "exit")] for name in "012"]
    assert exits == [["stopped"] * times for times in (3, 2, 1)]


@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
def test_a_node_that_is_slow_to_end_still_leaves_its_last_scores_model_and_checkpoint(workplace, mode):
    workplace.hold(2, "scoring 3")
    launcher = workplace.toy(f"--mode {mode} --rounds 3")
    workplace.await_hold()
    for node in "01":
        workplace.wait_for(workplace.run().node(node).model.exists, f"final model of node {node}")
    workplace.release()
    launcher.wait()
    assert len(workplace.models()) == 3
    assert all(node["round"] == 3 and node["metrics"] for node in workplace.summary()["nodes"].values())
    workplace("resume run --rounds 4")
    assert [[event["round"] for event in workplace.events(node)] for node in "012"] == [[1, 2, 3, 4]] * 3


def test_a_daemon_on_another_machine_of_a_shared_disk_gets_no_signal_here(workplace):
    workplace.hold(0, 1)
    workplace.toy("--nodes 1")
    workplace.await_hold()
    folder = workplace.run().node("0")
    (folder.path / "host").write_text("elsewhere")
    with pytest.raises(InputError, match="runs on 'elsewhere'"):
        folder.signal(signal.SIGKILL)
    assert folder.pid()


def test_a_node_without_a_majority_says_whom_it_waits_for_and_gives_up(workplace):
    launcher = workplace.toy(f"{ENDLESS} --mode leader --set network.give_up=2")
    workplace.until(2)
    for node in "01":
        os.kill(workplace.pid(node), signal.SIGKILL)
    error = launcher.wait(1).err
    assert "node 2 failed: gave up after 2 s: cannot elect a leader: 1 of 3 voters can be reached" in error
    assert "node 0 was killed by signal 9" in error


def test_status_shows_the_leader_and_whom_it_waits_for(workplace):
    workplace.hold(2, 3)
    launcher = workplace.toy('--mode leader --set leader.voters=["1"]')
    workplace.await_hold()

    def waiting():
        nodes = json.loads(workplace("status run --json").out)["nodes"]
        return nodes["1"]["waiting"] == {"2": "it is at work on round 3"} and nodes

    nodes = wait_for(waiting)
    assert [(node["role"], node["round"]) for node in nodes.values()] == [
        ("follower", 2),
        ("leader", 2),
        ("follower", 2),
    ]
    assert nodes["1"]["trusted"] == ["0", "2"]
    assert nodes["1"]["bytes_sent"] > 0
    assert "2 (it is at work on round 3)" in workplace("status run").out
    assert "still run" in workplace("resume run", status=2).err
    workplace.release()
    launcher.wait()
    assert workplace("status run").out.count("finished") == 3


def test_carried_state_and_feedback_outlive_the_leader_and_reach_only_their_node(workplace):
    workplace.hold(1, 4)
    launcher = workplace.toy(f"--method {TOY}:Tattler --nodes 4 --set checkpoint.every=0")
    workplace.await_hold()
    leader = workplace.until(1)["leader"]
    os.kill(workplace.pid(leader), signal.SIGKILL)
    workplace.release()
    launcher.wait(3)
    survivor = min(set("0123") - {leader})
    heard = [(event["training"]["carried"], event["training"]["told"]) for event in workplace.events(survivor)]
    assert heard == [(0, 0), (1, 1), (2, 1), (3, 1), (4, 1), (5, 1)]
    stored = b"".join(path.read_bytes() for path in workplace.run().node(survivor).path.glob("checkpoint-*"))
    assert [name for name in "0123" if f"secret for {name}".encode() in stored] == [survivor]


def test_the_topology_is_swapped_by_command_and_by_saving_the_file(workplace):
    file, ring = workplace.folder / "graph.txt", "0 1\n1 2\n2 3\n3 0\n"
    file.write_text(ring)
    launcher = workplace.toy(f"{ENDLESS} --nodes 4 --topology graph.txt")
    assert set(workplace.until(0)["used"]) == set("013")
    workplace.until(2)
    assert "4 of 4 nodes told" in workplace("topology set run full").out
    workplace.until_mixed("0123", by=0)
    file.write_text(ring[:9])
    wait_for(lambda: "the old topology stays in force" in launcher.err)
    assert "graph.txt" in workplace("topology set run graph.txt", status=2).err
    workplace.until_mixed("0123", by=0)
    file.write_text("0 2\n2 1\n1 3\n")
    workplace.until_mixed("02", by=0)
    stop(workplace, launcher)
    assert len(workplace.events(0, "start")) == 1
    rounds = [event["round"] for event in workplace.events(0)]
    assert rounds == list(range(1, len(rounds) + 1))


def test_async_nodes_finish_while_a_neighbour_is_held_up(workplace):
    workplace.hold(2, 2)
    launcher = workplace.toy("--mode async --rounds 30")
    workplace.until(0, lambda event: event["round"] == 30)
    assert len(workplace.events(2)) <= 1
    workplace.release()
    launcher.wait()


def test_a_node_that_stays_frozen_holds_up_neither_the_progress_nor_the_end(workplace):
    workplace.hold(1, 2)
    launcher = workplace.toy("--set network.timeout=1 --set network.give_up=0.5")
    workplace.await_hold()
    os.kill(workplace.pid(1), signal.SIGSTOP)
    launcher.wait(3)
    assert "for '1', frozen by a signal" in launcher.err
    assert "round 6/6" in launcher.out
    workplace.release()
    assert "resume run --rounds 12" in workplace("resume run", status=3).out
    assert workplace.summary()["nodes"]["1"]["missed_rounds"] >= 5


def test_a_node_whose_peers_are_frozen_waits_for_them(workplace):
    workplace.hold(1, 2)
    launcher = workplace.toy("--nodes 2 --set network.timeout=1")
    workplace.await_hold()
    os.kill(frozen := workplace.pid(1), signal.SIGSTOP)
    workplace.until(0, lambda event: not event["alive"], kind="peer")
    assert "1 (it has fallen silent)" in workplace("status run").out
    workplace.release()
    os.kill(frozen, signal.SIGCONT)
    launcher.wait()
    assert [set(event["used"]) for event in workplace.events(0)] == [{"0", "1"}] * 6


def test_the_survivor_of_two_ends_with_a_model_and_logs_that_it_went_on_alone(workplace):
    workplace.hold(1, 2)
    launcher = workplace.toy("--nodes 2 --set network.give_up=1")
    workplace.await_hold()
    os.kill(workplace.pid(1), signal.SIGKILL)
    launcher.wait(3)
    assert workplace.events(0)[-1]["round"] == 6 and "0" in workplace.models()
    assert [list(event["peers"]) for event in workplace.events(0, "alone")] == [["1"]]


def test_a_node_that_trains_alone_skips_no_round_after_a_crash(workplace):
    workplace.hold(1, 2)
    launcher = workplace.toy("--method local")
    workplace.await_hold()
    os.kill(workplace.pid(1), signal.SIGKILL)
    launcher.wait(3)
    workplace.release()
    workplace("resume run")
    assert {event["round"] for event in workplace.events(1) if event["training"]} == {1, 2, 3, 4, 5, 6}


@pytest.mark.parametrize("mode", ["gossip", "async"])
def test_a_topology_set_while_the_run_is_stopped_holds_when_it_resumes(workplace, mode):
    workplace.toy(f"--nodes 4 --topology star --rounds 2 --mode {mode} --set toy.seconds=0.03").wait()
    workplace("topology set run full")
    workplace("resume run --rounds 12")
    assert all(workplace.events(node)[-1]["round"] == 12 for node in "0123")
    assert any(set(event["used"]) - {"0", node} for node in "123" for event in workplace.events(node)[2:])


def test_a_run_is_not_resumed_on_changed_data(workplace):
    random = np.random.default_rng(0)
    inputs, labels = random.normal(size=(200, 4)).astype("float32"), np.arange(200) % 2
    np.savez(workplace.folder / "data.npz", x=inputs, y=labels)
    workplace("run --data data.npz --nodes 2 --rounds 1 --out run")
    np.savez(workplace.folder / "data.npz", x=inputs[::-1], y=labels[::-1])
    assert "is not what it was" in workplace("resume run --rounds 2", status=2).err
    assert workplace.run().config().rounds == 1


def test_updates_that_are_dropped_do_not_make_up_a_quorum(workplace):
    command = workplace.toy('--mode leader --rounds 1 --set leader.quorum=3 --set toy.poisoned=["1"]').wait(1)
    assert not any(event["used"] for node in "012" for event in workplace.events(node))
    assert "only 2 updates passed" in command.err
