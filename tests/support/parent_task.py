"""The gated task with a trainer that starts processes. They write their ids to files named `child-PID`."""

import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

from gated_task import Gated
from torch.utils.data import DataLoader, Dataset


def announce(pid):
    Path(f"child-{pid}").touch()


class Endless(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        announce(os.getpid())
        time.sleep(1000)


class Waiting(Gated):
    """At a hold it has three children: one that is hard to end, one in its process group, and a loader's worker."""

    name = "toy"

    def wait_at(self, gate):
        if Path(f"hold-{gate}").exists():
            stubborn = "trap '' TERM; sleep 1000 & : > child-$!"
            subprocess.run(["/bin/sh", "-c", stubborn], env={"PATH": os.defpath}, start_new_session=True, check=True)
            announce(subprocess.Popen(["sleep", "1000"]).pid)
            list(DataLoader(Endless(), num_workers=1, multiprocessing_context="fork"))


class Checking(Gated):
    """At a hold it waits for a command, and raises if that dies."""

    name = "toy"

    def wait_at(self, gate):
        if Path(f"hold-{gate}").exists():
            subprocess.run(["/bin/sh", "-c", ": > child-$$; exec sleep 1000"], check=True)


def signal_state(_):
    handlers = signal.getsignal(signal.SIGINT) is signal.default_int_handler, signal.getsignal(signal.SIGTERM)
    return signal.pthread_sigmask(signal.SIG_BLOCK, []), handlers


class Healthy(Gated):
    """Ends its own children in each training."""

    name = "toy"

    def pass_gate(self, node):
        context = multiprocessing.get_context("fork")
        with context.Pool(2) as pool:
            assert pool.map(signal_state, [0]) == [(set(), (True, signal.SIG_DFL))]
        fork = context.Process(target=time.sleep, args=(30,))
        fork.start()
        fork.terminate()
        fork.join()
        command = subprocess.Popen(["sleep", "30"])
        command.terminate()
        assert (fork.exitcode, command.wait()) == (-signal.SIGTERM, -signal.SIGTERM)
