"""`covey status` tells apart the ways in which a node can be of no use."""

import threading
import time

import pytest
import zmq
from msgspec.structs import replace

from covey.node.control.commands import link_to
from covey.node.storage.keys import SecretKey
from covey.node.storage.signed_roster import SignedRoster
from covey.protocol.messages import OPERATOR, Query, Report
from support.clusters import GATED, addresses, init, start_nodes
from support.intruders import header
from support.processes import PATIENCE


def test_a_daemon_of_another_run_or_operator(workplace, await_state):
    run = init(workplace, 3)
    roster = run.roster().roster
    workplace(f"init other --hosts {roster.member('0').address},{addresses(1)[0]}", *GATED)
    start_nodes(workplace, "0", "other")
    workplace("pack run --name 1")
    usurper = SecretKey()
    signed = SignedRoster.sign(replace(roster, operator=usurper.public), usurper)
    workplace.run("run/sites/1").roster_file.write_bytes(signed.content)
    workplace.start("node run/sites/1")
    await_state("0", "another run")
    await_state("1", "key refused")
    with link_to(run, [roster.member("1")], PATIENCE) as link:
        time.sleep(0.2)  # lets the refusal come before the question
        assert link.ask(Query())["1"].kind == "key refused"
    await_state("2", "unknown")


@pytest.mark.parametrize(
    ("file", "old", "new", "state", "detail"),
    [
        ("config.toml", "lr = 0.1", "lr = 0.2", "different settings", "lr is 0.2 there and 0.1 here"),
        ("config.toml", '"fedavg"', '"fedmedian"', "different settings", "method is fedmedian there and fedavg here"),
        ("code/task/gated_task.py", "16, CLASSES", "16, 7", "different model", "tensor 4."),
    ],
)
def test_a_site_that_differs_is_named_with_what_differs(workplace, await_state, file, old, new, state, detail):
    init(workplace, 3, "--lr 0.1")
    workplace("pack run --name 2")
    path = workplace.folder / "run/sites/2" / file
    path.write_text(path.read_text().replace(old, new))
    workplace.hold(0, 1)
    start_nodes(workplace, "01")
    workplace.start("node run/sites/2")
    workplace.await_hold()
    assert detail in await_state("2", state)["detail"]
    await_state("0", "running")


@pytest.mark.parametrize(
    ("answer", "detail"),
    [(b"\x63", "version 99"), (header(OPERATOR, Report({"round": "many"})), "not understood")],
)
def test_an_answer_that_is_not_ours_is_another_version(workplace, status, answer, detail):
    run = init(workplace, 1)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.curve_secretkey, socket.curve_server = SecretKey.load(run.key_file("0")).secret.encode(), True
        socket.rcvtimeo = 60_000
        socket.bind(f"tcp://{run.roster().roster.member('0').address}")
        daemon = threading.Thread(target=lambda: socket.send_multipart([socket.recv_multipart()[0], answer]))
        daemon.start()
        node = status()["0"]
        daemon.join()
    assert node["state"] == "another version" and detail in node["detail"]
