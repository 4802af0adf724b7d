"""Bounds the decoding that one member can ask of a node. Weights need no such bound: they come only when asked for."""

import time

from ..protocol.wire import MAX_HEADER

BYTES_PER_SECOND = 2 * MAX_HEADER
MOST_SAVED = 4 * MAX_HEADER
BYTES_PER_MESSAGE = 200
"""What handling a message costs, however short it is."""


class Allowance:
    def __init__(self) -> None:
        self._left, self._at = float(MOST_SAVED), time.monotonic()

    def spend(self, size: int) -> bool:
        now, cost = time.monotonic(), size + BYTES_PER_MESSAGE
        self._left, self._at = min(MOST_SAVED, self._left + (now - self._at) * BYTES_PER_SECOND), now
        if self._left < cost:
            return False
        self._left -= cost
        return True
