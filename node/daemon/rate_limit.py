"""Limits the decoding that one peer can ask of a node. Weights need no such limit: they come only when asked for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

SHARE = 0.05
"""The fraction of a core that one peer may use for decoding headers."""
SHORT_HEADER, SHORT_DISCOUNT = 4096, 0.25
"""Short headers are charged at a discount, or an honest peer in rounds of a millisecond would exceed its share."""
MAX_BURST = 0.25
"""The most seconds of decoding that a peer can save up."""
SIGNED_BYTES_PER_SECOND = 50e6


class RateLimiter:
    """A token bucket for one peer, in seconds of this thread's CPU time, so that a busy machine is not its fault."""

    def __init__(self) -> None:
        self._tokens, self._refilled_at = MAX_BURST, time.monotonic()

    def is_exceeded(self) -> bool:
        """Refill the bucket, and return whether it is still empty."""
        now = time.monotonic()
        self._tokens, self._refilled_at = min(MAX_BURST, self._tokens + (now - self._refilled_at) * SHARE), now
        return self._tokens <= 0

    @contextmanager
    def charging(self, size: int) -> Iterator[None]:
        """Charge the peer for the time that the block takes to decode a header of this size."""
        began = time.thread_time()
        try:
            yield
        finally:
            spent = min(MAX_BURST / 2, time.thread_time() - began)  # one long garbage collection is not a flood
            self._tokens -= spent * (SHORT_DISCOUNT if size <= SHORT_HEADER else 1)
            self._refilled_at = time.monotonic()  # no refill during decoding, or a starved node's would never empty

    def charge_for_signature(self, size: int) -> None:
        """Charge the peer for the estimated time to verify a signed roster of this size."""
        self._tokens -= size / SIGNED_BYTES_PER_SECOND + 1e-3
