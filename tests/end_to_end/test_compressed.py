"""Compressed runs on real daemons."""

import os
import signal

import pytest
import torch
from safetensors.torch import load

from support.federation import Federation
from support.processes import TOY, wait_for

BALLAST = 100_000
WHOLE = 4 * BALLAST


def assert_as_in_one_process(workplace, **settings):
    reference = Federation(task=f"{TOY}:Gated", nodes=3, rounds=6, epochs=1, **settings).run()
    for node, stored in workplace.models().items():
        torch.testing.assert_close(load(stored), reference.learners[node].state_dict(), rtol=0, atol=0)
        assert not workplace.events(node, "dropped")


@pytest.mark.parametrize(
    ("method", "mode", "compress"),
    [("trust", "gossip", "topk:0.1"), ("fedavg", "gossip", "bf16"), ("scaffold", "leader", "topk:0.1")],
)
def test_a_stop_and_resume_changes_no_byte(workplace, method, mode, compress):
    workplace.hold(1, 3)
    launcher = workplace.toy(f"--method {method} --mode {mode} --compress {compress} --threads 1")
    workplace.stop_at_hold(launcher)
    workplace("resume run")
    assert_as_in_one_process(workplace, method=method, mode=mode, compress=compress)


def test_a_new_leader_in_every_round_changes_no_byte(workplace):
    workplace.toy("--mode leader --compress int8 --threads 1 --set leader.rotate_every=1").wait()
    assert len({event["leader"] for event in workplace.events(0)}) == 3
    assert_as_in_one_process(workplace, method="fedavg", mode="leader", compress="int8")


def until_compressed(workplace, nodes, combined):
    """Wait until some round has just these models in it, and then until each node has a round of few bytes."""

    def await_round(names, condition):
        seen = {name: len(workplace.events(name)) for name in names}
        wait_for(lambda: any(any(map(condition, workplace.events(name)[seen[name] :])) for name in names))

    await_round(nodes, lambda event: set(event["used"]) == set(combined))
    for node in nodes:
        await_round(node, lambda event: WHOLE / 40 < event["bytes_sent"] < WHOLE / 4)


@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
def test_changes_cross_again_after_a_crash_a_return_and_a_new_topology_or_leader(workplace, mode):
    options = f"--nodes 4 --rounds 100000 --set toy.seconds=0.05 --set toy.ballast={BALLAST} --set checkpoint.every=0"
    launcher = workplace.toy(f"{options} --mode {mode} --compress topk:0.1" + " --topology ring" * (mode != "leader"))
    victim = workplace.until(1, lambda event: event["round"] == 3)["leader"] or "0"
    survivors = sorted(set("0123") - {victim})
    os.kill(workplace.pid(victim), signal.SIGKILL)
    until_compressed(workplace, survivors, survivors)
    returned = workplace.start(f"node run --name {victim}")
    workplace("topology set run full")
    until_compressed(workplace, "0123", "0123")
    workplace("stop run")
    launcher.wait(130)
    returned.wait(130)
    # A change that met another base would fail its checksum, and be logged.
    assert not [event for node in "0123" for event in workplace.events(node, "dropped")]


def test_the_audit_is_of_what_the_others_got(workplace):
    workplace.toy("--mode leader --rounds 2 --compress topk:0.1 --audit").wait()
    upload = load(workplace.run().node("0").upload(2).read_bytes())
    assert 0 < (upload["sent/0.weight"] != upload["start/0.weight"]).float().mean() < 0.2
    assert workplace.summary()["privacy"]
