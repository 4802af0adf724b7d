import json
import os
import signal
import time

import numpy as np
import pytest

from support.processes import TOY, is_gone, wait_for

ENDLESS = "--rounds 100000 --set toy.seconds=0.02"


def stop(workplace, launcher):
    workplace("stop run")
    launcher.wait(130)


def combiner(workplace, survivor):
    leader = workplace.events(survivor)[-1]["leader"]
    return survivor if leader is None else leader


def until_used(workplace, survivor, wanted):
    """Wait for a round from now on that combines just these nodes."""
    since = time.time()

    def found():
        latest = workplace.events(combiner(workplace, survivor))[-1]
        return latest["time"] > since and set(latest["used"]) == set(wanted) and latest

    return wait_for(found, f"a round of {wanted}")


@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
def test_a_killed_node_is_passed_over_and_comes_back_to_the_current_round(workplace, mode):
    # With this timeout, only noticing the closed connection can let the run go on.
    launcher = workplace.toy(f"{ENDLESS} --mode {mode} --set network.timeout=1000 --set checkpoint.every=0")
    victim = workplace.until(1, lambda event: event["round"] == 3)["leader"] or "0"
    survivors = sorted(set("012") - {victim})
    assert "already running" in workplace(f"node run --name {victim}", status=2).err
    os.kill(workplace.pid(victim), signal.SIGKILL)
    alone_at = until_used(workplace, survivors[0], survivors)["round"]
    status = json.loads(workplace("status run --json").out)["nodes"]
    assert [status[name]["state"] for name in (victim, *survivors)] == ["dead", "running", "running"]
    workplace.until(survivors[0], lambda event: event["round"] > alone_at + 5)
    done_before = len(workplace.events(victim))
    returned = workplace.start(f"node run --name {victim}")
    until_used(workplace, survivors[0], "012")
    assert wait_for(lambda: workplace.events(victim)[done_before:])[0]["round"] > alone_at
    stop(workplace, launcher)
    returned.wait(130)
    rounds = [event["round"] for event in workplace.events(survivors[0])]
    assert rounds == list(range(1, len(rounds) + 1))


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_a_frozen_node_is_passed_over_and_rejoins(workplace, mode):
    launcher = workplace.toy(f"{ENDLESS} --mode {mode} --set network.timeout=1")
    victim = workplace.until(1)["leader"] or "0"
    survivors = sorted(set("012") - {victim})
    pid = workplace.pid(victim)
    os.kill(pid, signal.SIGSTOP)
    until_used(workplace, survivors[0], survivors)
    os.kill(pid, signal.SIGCONT)
    until_used(workplace, survivors[0], "012")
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
    assert "give more than its 3" in workplace("resume run --rounds 2", status=2).err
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


def test_a_node_without_a_majority_says_whom_it_waits_for_and_gives_up(workplace):
    launcher = workplace.toy(f"{ENDLESS} --mode leader --set network.give_up=2")
    workplace.until(2)
    for node in "01":
        os.kill(workplace.pid(node), signal.SIGKILL)
    error = launcher.wait(1).err
    assert "node 2 failed: gave up after 2 s: no leader, for want of a majority of the voters (0: " in error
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
    assert "4 of 4 nodes told" in workplace("topology set run full").out
    until_used(workplace, "0", "0123")
    file.write_text(ring[:9])
    wait_for(lambda: "the old topology stays in force" in launcher.err)
    assert "graph.txt" in workplace("topology set run graph.txt", status=2).err
    until_used(workplace, "0", "0123")
    file.write_text("0 2\n2 1\n1 3\n")
    until_used(workplace, "0", "02")
    stop(workplace, launcher)
    assert len(workplace.events(0, "start")) == 1
    rounds = [event["round"] for event in workplace.events(0)]
    assert rounds == list(range(1, len(rounds) + 1))


def test_async_nodes_finish_while_a_neighbour_is_stuck(workplace):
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
    assert "'1' missed up to" in workplace("resume run").out
    assert workplace.summary()["nodes"]["1"]["missed_rounds"] > 0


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
    command = workplace.toy('--mode leader --rounds 1 --set leader.quorum=3 --set toy.poisoned=["1"]').wait()
    assert not any(event["used"] for node in "012" for event in workplace.events(node))
    assert "only 2 updates passed" in command.err
