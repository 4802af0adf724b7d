"""Says whom a stop waits for, once it takes longer than a healthy one does."""

import time
from collections.abc import Callable, Collection

from ...topology.graph import listed

QUIET_SECONDS = 3.0


class SlowStop:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._has_spoken = say, False
        self._since: float | None = None

    def note(self, running: Collection[str]) -> None:
        """Call this every so often from the moment that the nodes are told to stop."""
        self._since = self._since or time.monotonic()
        if running and not self._has_spoken and time.monotonic() - self._since > QUIET_SECONDS:
            self._has_spoken = True
            nodes = "node" if len(running) == 1 else "nodes"
            self._say(f"waiting for {nodes} {listed(running)} to write a checkpoint; a daemon that hangs is killed")
