"""What a daemon refuses, and logs."""

import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import zmq
from msgspec.structs import replace

from covey.node.storage.keys import SecretKey
from covey.node.storage.signed_roster import SignedRoster
from covey.protocol import wire
from covey.protocol.messages import OPERATOR, Hello, Query, RosterUpdate, Stop
from support import intruders
from support.clusters import init, start_nodes
from support.intruders import dialling, header

MALFORMED = bytes([wire.VERSION, 0xC1])


@pytest.fixture
def run(workplace):
    """Node 0 runs, and waits for the others."""
    run = init(workplace, 3)
    start_nodes(workplace, "0")
    workplace.until(0, kind="start")
    return run


def dial(run, key):
    return dialling(run.roster().roster.member("0"), key)


def try_to_stop(socket):
    with suppress(zmq.Again):  # the handshake may have failed already, and then the socket has nowhere to send
        socket.send(header(OPERATOR, Stop()), zmq.DONTWAIT)


def refusal(workplace, reason):
    return workplace.until(0, lambda event: reason in event["reason"], "refused")


def test_an_unlisted_key_is_refused(workplace, run, await_state):
    stranger = SecretKey()
    with dial(run, stranger) as socket:
        try_to_stop(socket)
        assert "127.0.0.1" in refusal(workplace, f"{stranger.public} is not on the roster")["peer"]
    await_state("0", "running")


def test_nothing_gets_in_over_plain_tcp(run, await_state):
    with dial(run, None) as socket:
        failures = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        with socket.get_monitor_socket(failures) as monitor:
            socket.connect(socket.last_endpoint.decode().replace("127.0.0.1", "localhost"))
            try_to_stop(socket)
            assert monitor.poll(60_000)
            socket.disable_monitor()
    await_state("0", "running")


def test_a_member_cannot_claim_another_name_or_give_orders(workplace, run, await_state):
    key = SecretKey.load(run.key_file("1"))
    forged = SignedRoster.sign(replace(run.roster().roster, version=9), key)
    with dial(run, key) as socket:
        for frames, reason in [
            ([header("2", Hello(""))], "claims to be 2"),
            ([header(OPERATOR, Stop())], "claims to be the operator"),
            ([header("1", Stop())], "only the operator may"),
            ([header("1", Query()), b"", b""], "more than two frames"),
            ([MALFORMED], "malformed"),
        ]:
            socket.send_multipart(frames)
            assert refusal(workplace, reason)["peer"] == "1"
        assert not socket.poll(0)
    await_state("0", "running")
    # A member that has been greeted may pass a roster on, so this one is tried from a real daemon's folder.
    workplace("pack run --name 1")
    site = workplace.run("run/sites/1")
    site.roster_file.write_bytes(forged.content)
    workplace.start("node run/sites/1")
    assert refusal(workplace, "does not bear the operator's signature")["peer"] == "1"
    assert run.roster("0").roster.version == 0


def test_a_revoked_key_is_refused_on_an_open_connection_and_on_a_new_one(workplace, run):
    key = SecretKey.load(run.key_file("2"))
    with dial(run, key) as socket:
        socket.send(MALFORMED)
        refusal(workplace, "malformed")
        workplace("remove run --name 2")
        socket.send(header("2", RosterUpdate()))
        assert refusal(workplace, "revoked")["peer"] == key.public
    with dial(run, key):
        refusal(workplace, f"{key.public} is not on the roster")
    assert not run.key_file("2").exists()


def test_a_flooding_member_neither_stalls_the_others_nor_fills_their_memory(workplace):
    run = init(workplace, 4, "--rounds 8 --set network.timeout=240")
    workplace.hold(1, 2)
    workplace.hold(2, 8)
    *nodes, traitor = start_nodes(workplace, "0123")
    workplace.await_hold()
    for name in "02":  # or they would wait for a node that they have never met
        workplace.until(name)
    traitor.process.kill()
    victim = psutil.Process(workplace.pid(0))
    before = victim.memory_info().rss
    with subprocess.Popen([sys.executable, intruders.__file__, run.path, "3", "0"]) as flooder:
        try:
            assert refusal(workplace, "floods")["peer"] == "3"
            (workplace.folder / "hold-1-2").unlink()
            workplace.until(0, lambda event: event["round"] == 7)
            assert flooder.poll() is None
            assert victim.memory_info().rss - before < 300e6
        finally:
            flooder.kill()
    workplace.release()
    for node in nodes:
        node.wait()
    assert [event["used"].keys() >= {"0", "1", "2"} for event in workplace.events(0)] == [True] * 8
    assert len(workplace.events(0, "refused")) < 200
