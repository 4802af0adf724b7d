"""Commands and daemons under a low limit on open files, which is both soft and hard."""

import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from functools import partial

import pytest
import zmq

from covey.node.config.schema import Config
from covey.node.control.create_run import create_run
from covey.node.daemon.addresses import listening_endpoint, remove_socket
from covey.node.daemon.descriptors import peer_count, raise_limit
from covey.node.storage.keys import SecretKey
from covey.protocol import wire
from covey.protocol.messages import OPERATOR, Query, Report, RosterUpdate, Stop
from covey.topology.load import load_graph
from covey.topology.roster import DeploymentKind, Member
from support.clusters import Environment, addresses, init
from support.intruders import header


def limited(count):
    return Environment({}, open_files=count)


def needed_by(refused):
    return int(re.search(r"needs (\d+) file descriptors", refused.err)[1])


@contextmanager
def listeners(run, count, transport, down):
    """A run's nodes as sockets that answer the operator. Yields the connection and kind of each one's messages."""
    if raise_limit() < 5 * count:
        pytest.skip("the hard limit on open files is too low for so many listeners")
    graph, heard, over = load_graph("ring", count, 0), defaultdict(list), threading.Event()
    keys, places = (
        {name: SecretKey() for name in graph.names},
        addresses(count) if transport == "tcp" else [None] * count,
    )
    members = [Member(name, keys[name].public, place) for name, place in zip(graph.names, places, strict=True)]
    kind = DeploymentKind.LOCAL if transport == "ipc" else DeploymentKind.BY_HAND
    create_run(run, Config(topology="ring", mode="gossip"), graph, members, {}, kind)
    context, poller, names = zmq.Context(), zmq.Poller(), {}
    context.max_sockets = 2 * count
    for member in (member for member in members if member.name not in down):
        names[socket := context.socket(zmq.ROUTER)] = member.name
        if member.address:
            socket.curve_secretkey, socket.curve_server = keys[member.name].secret.encode(), True
        socket.bind(listening_endpoint(run, member, None))
        poller.register(socket, zmq.POLLIN)
    state = {"run": run.roster().roster.run, "role": "peer", "roster": 0, "round": 1, "bytes_sent": 0}
    state |= {key: {} for key in ("metrics", "used", "waiting", "absent")}

    def serve():
        while not over.is_set():
            for socket, _ in poller.poll(20):
                route, head, *_ = socket.recv_multipart()
                heard[names[socket]].append((route, kind := type(wire.decode(head).message)))
                socket.send_multipart([route, header(OPERATOR, Report(state | {"name": names[socket]}))])
                if kind is Stop:
                    poller.unregister(socket)
                    socket.close()

    server = threading.Thread(target=serve)
    server.start()
    try:
        yield heard
    finally:
        over.set()
        server.join()
        context.destroy(0)
        for member in members:
            remove_socket(run, member)


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
@pytest.mark.parametrize(("count", "limit"), [(100, 64), pytest.param(1024, 1024, marks=pytest.mark.slow)])
def test_commands_reach_more_nodes_than_they_have_descriptors(workplace, transport, count, limit):
    command, down = partial(workplace, first=limited(limit)), {"3", str(count - 1)}
    with listeners(workplace.run(), count, transport, down) as heard:
        nodes = json.loads(command("status run --json").out)["nodes"]
        assert {name for name, node in nodes.items() if node["state"] != "running"} == down
        assert f"{count - 2} of {count:,} nodes told" in command("topology set run star").out
        assert f"stopped {count - 2:,} nodes" in command("stop run").out
    assert {tuple(kind for _, kind in own) for own in heard.values()} == {(Query, Query, RosterUpdate, Query, Stop)}
    connected_first = sum(own[-1][0] == own[-2][0] for own in heard.values())
    assert connected_first >= (0.8 * count if limit >= count else 1)


@pytest.mark.parametrize(
    ("settings", "peers"),
    [
        ({"mode": "gossip"}, 2),
        ({"mode": "gossip", "rounds": 5, "gossip": {"redraw_every": 2}}, 6),
        ({"mode": "gossip", "gossip": {"redraw_every": 1}}, 9),
        ({"mode": "leader"}, 9),
        ({"mode": "leader", "leader": {"voters": "0,1,2"}}, 9),
        ({"mode": "leader", "leader": {"voters": "1,2,3"}}, 3),
    ],
)
def test_a_node_on_a_ring_is_counted_all_the_peers_that_it_may_come_to_have(settings, peers):
    assert peer_count(Config.parse(settings), [load_graph("ring", 10, 0)], "0") == peers


@pytest.mark.parametrize("options", ["", "--mode leader --set toy.ballast=300000"])
def test_the_number_that_a_refusal_names_is_enough(workplace, options):
    init(workplace, 4, options)
    refused = workplace("node run --name 0", first=limited(48), status=2)
    assert "node '0', with 3 peers, needs" in refused.err and not workplace.run().node("0").events.exists()
    for node in [workplace.start(f"node run --name {name}", first=limited(needed_by(refused))) for name in "0123"]:
        node.wait()
    assert max(len(event["used"]) for name in "0123" for event in workplace.events(name)) == 4
    assert not any(event["alone"] for name in "0123" for event in workplace.events(name))


def test_a_topology_that_a_running_node_has_no_descriptors_for_is_refused(workplace, await_state):
    init(workplace, 24, "--topology ring")
    needed = needed_by(workplace("node run --name 0", first=limited(48), status=2))
    workplace.start("node run --name 0", first=limited(needed))
    await_state("0", "running")
    refused = workplace("topology set run full", status=2)
    assert "node '0', with 23 peers" in refused.err and needed_by(refused) > needed
    assert workplace.run().roster().roster.version == 0
    assert "1 of 24 nodes told" in workplace("topology set run ring").out
