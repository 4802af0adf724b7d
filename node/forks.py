"""Keeps a daemon's signal handlers, lock, pipes and sockets from the processes that its trainer forks.

A DataLoader's or a pool's workers are copies of the daemon, so closing on exec does nothing for them.
"""

import os
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_withheld: dict[int, os.stat_result] = {}


def withhold(*descriptors: int) -> None:
    """Keep these descriptors from the processes that are forked from now on."""
    _withheld.update({descriptor: os.fstat(descriptor) for descriptor in descriptors})


def _sockets() -> set[int]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                found.add(descriptor)
    return found


@contextmanager
def withholding_sockets() -> Iterator[None]:
    """`withhold` the sockets that the block opens, for a library that does not tell their descriptors."""
    before = _sockets()
    yield
    withhold(*_sockets() - before)


def _drop_withheld() -> None:
    """Point the withheld descriptors at /dev/null. They stay open, as a copied object may yet close them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor, opened in _withheld.items():
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), opened):  # or it was closed, and the number used again
                os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
    _withheld.clear()


os.register_at_fork(after_in_child=_drop_withheld)


def reset_signals_in_forks() -> None:
    """Give forked children Python's own handlers. With the event loop's, a signal to one would stop the daemon."""
    daemon, forking = os.getpid(), threading.local()

    def block() -> None:
        """A pool may end its worker before that has run a line. A child's own children keep what it has set."""
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if os.getpid() == daemon else None

    def unblock() -> None:
        if forking.mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        if forking.mask is not None:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)
