"""Connections through OpenSSH's own client and server, on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest

from covey.node.config.schema import Config
from covey.node.control.create_run import create_run
from covey.node.daemon.addresses import Address
from covey.node.deploy.ssh.connection import GREETING, Connection, HostLost, packed
from covey.node.storage.keys import SecretKey
from covey.topology.load import load_graph
from covey.topology.roster import DeploymentKind, Member
from support.clusters import Environment, addresses, stand_in_for_ssh
from support.hosts import PATH
from support.processes import wait_for


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def program(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize(
    ("config", "holds"),
    [
        ("", {"connecttimeout 10", "serveraliveinterval 5"}),
        ("ConnectTimeout 45\nServerAliveInterval 60", {"connecttimeout 45", "serveraliveinterval 60"}),
        ("ConnectTimeout 2", {"connecttimeout 2"}),
        ("ProxyJump me@127.0.0.2:2222\nHost 127.0.0.2\nConnectTimeout 45", {"connecttimeout 55"}),
    ],
)
def test_the_users_own_timeouts_hold(tmp_path, monkeypatch, config, holds):
    """The stand-in has OpenSSH print the settings that it would connect with."""
    (tmp_path / "config").write_text(f"Host 127.0.0.1\n{config}\n")
    ssh = f'{program("ssh")} -F {tmp_path}/config -G "$@"'
    monkeypatch.setenv("COVEY_SSH", script(tmp_path / "ssh", f'[ "$1" = -G ] && exec {ssh}; {ssh} >{tmp_path}/used'))
    with pytest.raises(HostLost):
        Connection("127.0.0.1")
    assert holds <= set((tmp_path / "used").read_text().splitlines())


@pytest.mark.slow
@pytest.mark.parametrize(("most_startups", "hosts"), [("10:30:100", 48), ("3", 16)])
def test_no_host_is_lost_behind_a_jump_host(tmp_path, monkeypatch, most_startups, hosts):
    sshd, (jump, inner) = program("sshd"), (Address.parse(address).port for address in addresses(2))
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    (tmp_path / "known").write_text(f"* {(tmp_path / 'key.pub').read_text()}")
    (tmp_path / "config").write_text(
        f"Host jump\nPort {jump}\nHost inner*\nPort {inner}\nProxyJump jump\nHost *\nHostName 127.0.0.1\n"
        f"User {getpass.getuser()}\nIdentityFile {tmp_path}/key\nUserKnownHostsFile {tmp_path}/known\n"
        "KexAlgorithms curve25519-sha256\n"
    )
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1\nHostKey {tmp_path}/key\nAuthorizedKeysFile {tmp_path}/key.pub\nStrictModes no\n"
        "PidFile none\nPasswordAuthentication no\n"
    )
    (tmp_path / "greeting").write_bytes(GREETING + packed(version("covey")))
    monkeypatch.setenv("COVEY_REMOTE", script(tmp_path / "agent", f"cat {tmp_path}/greeting -"))
    monkeypatch.setenv("COVEY_SSH", f"{program('ssh')} -F {tmp_path}/config")

    def listens(port):
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return True

    serve = [sshd, "-Df", tmp_path / "sshd_config", "-p"]
    servers = [
        subprocess.Popen([*serve, str(port), f"-oMaxStartups={most}"])
        for port, most in ((jump, most_startups), (inner, 100))
    ]
    try:
        wait_for(lambda: listens(jump) and listens(inner))
        with ThreadPoolExecutor(hosts) as pool:
            attempts = [pool.submit(lambda login: Connection(login).close(), f"inner{n}") for n in range(hosts)]
        assert [attempt.exception() for attempt in attempts] == [None] * hosts
    finally:
        for server in servers:
            server.terminate()
            server.wait()


def test_status_and_stop_reach_more_hosts_than_they_can_be_connected_to(workplace, status):
    graph, run = load_graph("ring", 16, 0), workplace.run()
    ssh, _ = stand_in_for_ssh(workplace.folder, *graph.names)
    members = [Member(name, SecretKey().public, at, name) for name, at in zip(graph.names, addresses(16), strict=True)]
    create_run(run, Config(), graph, members, {}, DeploymentKind.SSH)
    for name in graph.names:  # an agent that has no daemon, and costs no start of Python
        replies = b"".join(
            packed([0, reply]) for reply in (None, {name: [False, 0, b""]}, None, {name: [False, 0, b""]})
        )
        (workplace.folder / "homes" / name / "replies").write_bytes(GREETING + packed(version("covey")) + replies)
    agent = script(workplace.folder / "agent", "cat replies; cat >requests")
    first = Environment({"COVEY_SSH": ssh, "COVEY_REMOTE": agent}, open_files=64)
    assert {node["state"] for node in status(first=first).values()} == {"not started"}
    assert workplace("stop run", first=first).out == "no node runs\n"
    assert "file descriptors" in workplace("resume run", first=first, status=2).err
