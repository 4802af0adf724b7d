"""How much memory this process can still take, so that data that would not fit is refused before it is built."""

import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from ...errors import InputError

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
USABLE_SHARE = 0.8
"""The rest is left for the model and the daemons."""


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control group and of those above it, as a container, systemd or Slurm sets them."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            file = CGROUPS / controllers / folder / ("memory.limit_in_bytes" if controllers else "memory.max")
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)


def _room(mapped: bool) -> Iterator[tuple[int, str]]:
    used = psutil.Process().memory_info()
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        yield limit - used.vms, "under this process's limit (ulimit -v)"
    if not mapped:
        yield psutil.virtual_memory().available, "on this machine"
        yield from ((limit - used.rss, "under the limit of this container or job") for limit in _cgroup_limits())


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(0, size) / 1e6:,.0f} MB"


def require_memory(size: int, what: str, advice: str, mapped: bool = False) -> None:
    """Raise an InputError unless `size` more bytes fit. A `mapped` file needs only addresses."""
    for room, where in sorted(_room(mapped)):
        if size > (usable := USABLE_SHARE * room):
            raise InputError(
                f"{what} would take {size_text(size)} of memory, and there is room for {size_text(usable)} {where}; "
                f"{advice}"
            )
