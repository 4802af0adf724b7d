"""Hosts made of network namespaces on a bridge of their own, with faults to put on their links.

Nothing is made in the machine's own namespaces, and all of it goes when its processes do.
"""

import ctypes
import os
import pwd
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from support.processes import wait_for

COVEY = str(Path(sys.executable).with_name("covey"))
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])

# Keeps the namespaces until its input closes, as it does however the test ends, and then ends what runs in them.
_HOLD = """echo; cat
for pass in 1 2; do for process in /proc/[0-9]*; do
    [ $process != /proc/$$ ] && [ $process/ns/net -ef /proc/$$/ns/net ] && kill -KILL ${process#/proc/} 2>/dev/null
done; done"""


def require(*programs):
    if os.geteuid() != 0:
        pytest.skip("making hosts out of network namespaces needs root")
    for program in ("unshare", "nsenter", "ip", *programs):
        if not shutil.which(program, path=PATH):
            pytest.skip(f"{program} is not installed")
    if subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("this machine lets root make no namespaces")


@dataclass
class Inside:
    """For a command's `first`: move into a host."""

    pid: int
    variables: dict = field(default_factory=dict)

    def __call__(self):
        libc = ctypes.CDLL(None, use_errno=True)
        for kind in ("net", "uts", "mnt"):
            with Path(f"/proc/{self.pid}/ns/{kind}").open() as namespace:
                assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
        os.environ.update(self.variables)
        os.setsid()  # Linux shares the processor out by session, so other tests cannot starve this host into silence


class Host:
    def __init__(self, name, number, home):
        self.name, self.ip, self.ip6, self.home = name, f"10.77.0.{number}", f"fd77::{number}", home
        command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", _HOLD]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._holder.stdout.readline()
        self.pid, self._started = self._holder.pid, []
        self.inside = Inside(self.pid, {"HOME": str(home), "PATH": f"{Path(COVEY).parent}:{PATH}"})
        home.mkdir(parents=True)

    def start(self, script, **how):
        """A shell script, in the home folder."""
        command = ["nsenter", "--target", str(self.pid), "--net", "--mount", "--uts", "sh", "-ec", f"cd; {script}"]
        how = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.STDOUT} | how
        self._started.append(subprocess.Popen(command, env=os.environ | self.inside.variables, text=True, **how))
        return self._started[-1]

    def run(self, script):
        process = self.start(script, stdout=subprocess.PIPE)
        output, _ = process.communicate()
        assert process.returncode == 0, f"{script}\n{output}"
        return output

    def await_port(self, port):
        wait_for(lambda: self.run(f"ss -Htln sport = {port}"), f"port {port} of {self.name}")

    def drop(self, *matches):
        rules = "".join(f"{match} drop; " for match in matches)
        self.run(f"nft 'table inet faults {{ chain input {{ type filter hook input priority 0; {rules}}}; }}'")

    def heal(self):
        self.run("nft delete table inet faults")

    def close(self):
        self._holder.communicate()
        for process in self._started:
            process.wait()


class Lan:
    """Each host has its own name, address and home folder. They share the rest of the disk."""

    def __init__(self, folder, names):
        self.folder, self.switch = folder, Host("switch", 0, folder / "switch")
        self.hosts = {name: Host(name, number, folder / "homes" / name) for number, name in enumerate(names, 1)}
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{h.ip} {h.name}\n" for h in self))
        self.switch.run("ip link add lan type bridge; ip link set lan up")
        for host in self:
            self.switch.run(
                f"ip link add to-{host.name} type veth peer name eth0 netns {host.pid}; "
                f"ip link set to-{host.name} master lan up"
            )
            users = folder / f"passwd-{host.name}"
            others = [":".join(map(str, user)) for user in pwd.getpwall() if user.pw_uid]
            users.write_text("\n".join([f"root:*:0:0::{host.home}:/bin/sh", *others, ""]))
            host.run(
                f"hostname {host.name}; mount --bind {folder}/hosts /etc/hosts; mount --bind {users} /etc/passwd; "
                f"mount -t tmpfs run /run; ip link set lo up; ip link set eth0 up; ip addr add {host.ip}/24 dev eth0"
            )
            if socket.has_ipv6 and Path("/proc/net/if_inet6").exists():
                host.run(f"ip addr add {host.ip6}/64 dev eth0 nodad")

    def __iter__(self):
        return iter(self.hosts.values())

    def __getitem__(self, name):
        return self.hosts[name]

    def close(self):
        for host in (*self, self.switch):
            host.close()

    def delay(self, host, milliseconds):
        """Both ways, through a program, as not every kernel has netem."""
        name, hub = host.name, self.folder / f"hub-{host.name}"
        self.switch.run(
            f"ip tuntap add a-{name} mode tap; ip tuntap add b-{name} mode tap; ip link add via-{name} type bridge; "
            f"ip link set via-{name} up; ip link set to-{name} master via-{name}; "
            f"ip link set a-{name} master via-{name} up; ip link set b-{name} master lan up"
        )
        self.switch.start(f"sleep infinity | vde_switch --hub --tap a-{name} --sock {hub}")
        wait_for((hub / "ctl").exists, "the hub")
        self.switch.start(f"sleep infinity | wirefilter -v {hub}:tap://b-{name} -d {milliseconds}")

    def throttle(self, host, bits_per_second):
        shaper = f"root tbf rate {bits_per_second}bit burst 4k latency 200ms"
        host.run(f"tc qdisc add dev eth0 {shaper}")
        self.switch.run(f"tc qdisc add dev to-{host.name} {shaper}")

    def serve_ssh(self, operator, hidden=()):
        """Let the operator log in to every other host, which cannot see the operator's folders."""
        operator.run(f"mkdir .ssh; for key in .ssh/id_ed25519 {self.folder}/hostkey; do {_KEYGEN} $key; done")
        public = (operator.home / ".ssh/id_ed25519.pub").read_text()
        (operator.home / ".ssh/known_hosts").write_text(f"* {(self.folder / 'hostkey.pub').read_text()}")
        (self.folder / "authorized_keys").write_text(public)
        (self.folder / "sshd_config").write_text(
            f"HostKey {self.folder}/hostkey\nAuthorizedKeysFile {self.folder}/authorized_keys\nStrictModes no\n"
            "PidFile none\nPasswordAuthentication no\nSubsystem sftp internal-sftp\n"
        )
        servers = [host for host in self if host is not operator]
        for host in servers:
            covers = "".join(f"mount -t tmpfs cover {folder}; " for folder in (operator.home, *hidden))
            host.start(
                f"{covers}mkdir /run/sshd; exec {shutil.which('sshd', path=PATH)} -Def {self.folder}/sshd_config"
            )
        for host in servers:
            host.await_port(22)

    def serve_slurm(self, controller):
        """Every other host is a compute node with two CPUs."""
        folder, nodes = self.folder / "slurm", [host for host in self if host is not controller]
        folder.mkdir()
        lines = [f"NodeName=n-{host.name} NodeHostname={host.name} NodeAddr={host.ip} CPUs=2\n" for host in nodes]
        (folder / "slurm.conf").write_text(
            _SLURM.format(folder=folder, controller=controller.name) + "".join(lines) + _PARTITION
        )
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for host in self:
            host.inside.variables["SLURM_CONF"] = str(folder / "slurm.conf")
        files = " ".join(f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
        controller.run(f"mungekey --keyfile={folder}/munge.key")
        controller.start(f"exec munged --foreground --force --socket={folder}/munge {files}")
        wait_for((folder / "munge").exists, "munged")
        controller.start("exec slurmctld -D")
        controller.await_port(6817)
        for host in nodes:
            host.start(f"exec slurmd -D -N n-{host.name}")
        wait_for(lambda: controller.run("sinfo -hN -o %t").split() == ["idle"] * len(nodes), "the compute nodes")


_KEYGEN = "ssh-keygen -q -t ed25519 -N '' -f"
_SLURM = """ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
ReturnToService=2
"""
_PARTITION = "PartitionName=all Nodes=ALL Default=YES\n"
