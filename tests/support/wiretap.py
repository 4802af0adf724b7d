"""Has daemons write down every byte that they hand to ZeroMQ."""

import os
from pathlib import Path

import zmq


def tap():
    """Call it in the launcher, before the daemons are forked."""
    send = zmq.Socket.send

    def tapped(socket, data, *arguments, **options):
        with Path(f"sent-{os.getpid()}").open("ab") as file:
            file.write(data)
        return send(socket, data, *arguments, **options)

    zmq.Socket.send = tapped


def everything_sent(folder):
    return b"".join(file.read_bytes() for file in folder.glob("sent-*"))
