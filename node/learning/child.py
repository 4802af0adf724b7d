"""Calls a function in a forked child, so that nothing which it does to memory, threads or CUDA reaches the caller."""

import json
import os
import select
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NoReturn

import psutil

LOOK_EVERY = 0.5


class ChildDiedError(Exception):
    """The child ended without a result. The message says how."""


def _be_child(work: Callable[[], Any], result: IO[str], done: int, limit: float) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)  # so that its own children, such as a DataLoader's workers, can be ended with it
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(limit) + 5)  # in case the parent is killed
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nothing, stream)
        json.dump(work(), result)
        result.flush()
        status = 0
        os.write(done, b".")
    finally:
        os._exit(status)


def _await_end(pid: int, done: int, limit: float, idle_limit: float) -> bool:
    """Return whether the child ended or gave its result in time. It is left for the caller to reap."""
    child, waited, idle, spent = psutil.Process(pid), 0.0, 0.0, 0.0
    # Looks are counted in place of seconds, so that a process which was suspended loses no time.
    while waited < limit and idle < idle_limit:
        if select.select([done], [], [], LOOK_EVERY)[0] or child.status() == psutil.STATUS_ZOMBIE:
            return True
        before, spent = spent, sum(child.cpu_times()[:2])
        is_idle = spent == before and child.status() != psutil.STATUS_RUNNING
        waited, idle = waited + LOOK_EVERY, idle + LOOK_EVERY if is_idle else 0.0
    return False


def call_in_child(work: Callable[[], Any], limit: float, idle_limit: float) -> Any:
    """Return the JSON value that `work` gives in a child, whose output is discarded.

    Raises `TimeoutError` after `limit` seconds, or after `idle_limit` in which the child has used no processor time,
    and `ChildDiedError` if it ends in any other way.
    """
    with tempfile.TemporaryFile("w+") as result:
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            _be_child(work, result, writing, limit)
        os.close(writing)
        try:
            has_ended = _await_end(pid, reading, limit, idle_limit)
        finally:
            os.close(reading)
            for kill in (os.killpg, os.kill):  # it may not have its group yet
                with suppress(OSError):
                    kill(pid, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        result.seek(0)
        with suppress(ValueError):
            return json.load(result)
    if not has_ended or status == -signal.SIGALRM:
        raise TimeoutError
    raise ChildDiedError(f"it was killed by signal {-status}" if status < 0 else f"it exited with status {status}")
