"""Clusters on loopback, and a stand-in for ssh that gives each login a home folder."""

import os
import resource
import socket
from dataclasses import dataclass

import numpy as np

from support.processes import TOY

GATED = ("--task", f"{TOY}:Gated")
SMALL = "--rounds 4 --epochs 1 --method fedavg --threads 1"

_SSH = """#!/bin/sh
for word; do [ "$word" = -G ] && {{ [ "$3" = alias ] && echo "hostname 127.0.0.9"; exit; }}; done
while [ "$1" != -- ]; do shift; done
HOME='{homes}'/$2
cd "$HOME" 2>/dev/null || {{ echo "ssh: connect to host $2: Connection refused" >&2; exit 255; }}
echo "Welcome! A login script prints this."
exec sh -c "$3"
"""


@dataclass
class Environment:
    """For a command's `first`."""

    variables: dict
    open_files: int | None = None
    """Both the soft and the hard limit."""

    def __call__(self):
        os.environ.update(self.variables)
        if self.open_files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (self.open_files, self.open_files))


_reserved = []


def _reserve_port():
    """A socket that is bound but does not listen keeps the system from handing its port to another test."""
    _reserved.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # which lets a daemon listen there all the same
    holder.bind(("", 0))
    return holder.getsockname()[1]


def addresses(count, host="127.0.0.1"):
    return [f"{host}:{_reserve_port()}" for _ in range(count)]


def init(workplace, nodes, options="", out="run"):
    """A cluster on the gated task, whose nodes are not started."""
    workplace(f"init {out} {SMALL} {options} --hosts {','.join(addresses(nodes))}", *GATED)
    return workplace.run(out)


def start_nodes(workplace, names, run="run"):
    return [workplace.start(f"node {run} --name {name}") for name in names]


def stand_in_for_ssh(folder, *logins):
    """Returns the program and the homes. Any other login is refused."""
    homes = [folder / "homes" / login for login in logins]
    for home in homes:
        home.mkdir(parents=True)
    program = folder / "ssh"
    program.write_text(_SSH.format(homes=folder / "homes"))
    program.chmod(0o755)
    return str(program), homes


def write_samples(path, seed, classes=(0, 1, 2)):
    generator = np.random.default_rng(seed)
    y = generator.choice(classes, 60)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=(2 * np.eye(6)[y] + generator.normal(size=(60, 6))).astype(np.float32), y=y)
