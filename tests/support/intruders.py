"""Sockets that say to a test's own daemons what no daemon would."""

import sys
from contextlib import contextmanager

import zmq

from covey.node.storage.keys import SecretKey
from covey.node.storage.run_folder import RunFolder
from covey.protocol import wire
from covey.protocol.messages import Chunk, Envelope, Hello, RosterUpdate, Setup

FLOOD_ROUNDS = 100_000


@contextmanager
def dialling(member, key):
    """With no key, it speaks in clear."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.sndhwm, socket.sndtimeo = 0, 16, 240_000
        if key:
            socket.curve_secretkey, socket.curve_publickey = key.secret.encode(), key.public.encode()
            socket.curve_serverkey = member.key.encode()
        socket.connect(f"tcp://{member.address}")
        yield socket


def header(sender, message):
    return wire.encode(Envelope(sender, 1, 1, 0, message))


def flood(run, name, victim):
    """The costliest messages of each kind, as fast as the victim takes them."""
    bulk = bytes(1 << 20)
    costly = [header(name, Chunk(1, 0, {"a": [[{}] * wire.MAX_ITEMS] * 60})), bulk]
    with dialling(run.roster().roster.member(victim), SecretKey.load(run.key_file(name))) as socket:
        for number in range(FLOOD_ROUNDS):
            socket.send_multipart(costly)
            socket.send_multipart([header(name, RosterUpdate()), bulk])
            for _ in range(50):
                socket.send(header(name, Hello("other", True, setup=Setup(str(number)))))


if __name__ == "__main__":
    flood(RunFolder.open(sys.argv[1]), *sys.argv[2:])
