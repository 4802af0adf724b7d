"""Ends the processes that a daemon's trainer started, once the daemon has gone.

A process group would not do: a daemon that left the terminal's would miss Ctrl-Z and could not read from it, and a
child may start a group of its own. Nor would an environment variable, which a forked child does not show to others.
So a daemon sets its soft limit on resident memory, which Linux does not enforce, to a random number. Every descendant
inherits that through fork and exec, whoever becomes its parent, and another process can read it.
"""

import resource
import secrets
import sys
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

GRACE = 1.0
"""Seconds from SIGTERM to SIGKILL, in which multiprocessing's resource tracker removes shared memory."""
CHECKS_PER_GRACE = 25
_MIN_RANGE = 1 << 24


def new_mark() -> int:
    """Return a number that no other process has as its limit, or 0 where processes cannot be marked."""
    hard = resource.getrlimit(resource.RLIMIT_RSS)[1]
    half = 1 << 61 if hard == resource.RLIM_INFINITY else hard // 2
    if sys.platform != "linux" or half < _MIN_RANGE:
        return 0
    return (half + secrets.randbelow(half - 1)) | 1  # limits that people set are even


def set_mark(mark: int) -> None:
    """Mark this process, and so all that it starts from here on."""
    if mark:
        resource.setrlimit(resource.RLIMIT_RSS, (mark, resource.getrlimit(resource.RLIMIT_RSS)[1]))


def is_alive(process: psutil.Process) -> bool:
    """Return whether any thread is left. A process is a zombie once its first has ended, but still holds its files."""
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    return False


def _marked(marks: Collection[int]) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):  # it has gone, or is another user's
            if resource.prlimit(pid, resource.RLIMIT_RSS)[0] in marks and is_alive(process := psutil.Process(pid)):
                found.append(process)
    return found


def end_marked(marks: Collection[int]) -> None:
    """End every process with one of these marks. One that not even SIGKILL ends, as on a dead disk, is left."""
    marks, asked = set(marks) - {0}, set[psutil.Process]()
    for check in range(3 * CHECKS_PER_GRACE):
        if not marks or not (left := _marked(marks)):
            return
        for process in left:
            with suppress(psutil.Error):
                if check >= CHECKS_PER_GRACE:
                    process.kill()
                elif process not in asked:
                    process.terminate()
        asked.update(left)
        time.sleep(GRACE / CHECKS_PER_GRACE)
