"""Bounds the decoding that one member can ask of a node. Weights need no such bound: they come only when asked for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

SHARE = 0.05
"""Of one core."""
SHORT_HEADER, SHORT_DISCOUNT = 4096, 0.25
"""An honest peer in rounds of a millisecond would use up the share with these."""
MOST_SAVED = 0.25
SIGNED_BYTES_PER_SECOND = 50e6


class Allowance:
    """In seconds of this thread's own time, so that a busy machine counts against nobody."""

    def __init__(self) -> None:
        self._left, self._at = MOST_SAVED, time.monotonic()

    def is_spent(self) -> bool:
        now = time.monotonic()
        self._left, self._at = min(MOST_SAVED, self._left + (now - self._at) * SHARE), now
        return self._left <= 0

    @contextmanager
    def charging(self, size: int) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            spent = min(MOST_SAVED / 2, time.thread_time() - began)  # one long garbage collection is no flood
            self._left -= spent * (SHORT_DISCOUNT if size <= SHORT_HEADER else 1)
            self._at = time.monotonic()  # decoding earns nothing, or a starved node would never find it spent

    def charge_for_signature(self, size: int) -> None:
        self._left -= size / SIGNED_BYTES_PER_SECOND + 1e-3
