"""How often checkpoints may be written, so that they take little of a node's time."""

CHECKPOINT_SHARE = 0.05
"""The largest fraction of a daemon's time that routine checkpoints may take."""
ASSUMED_BYTES_PER_SECOND = 200e6
"""The disk's speed, until a write has been timed."""


def checkpoint_interval(every: float, writing_time: float) -> float:
    """Return the seconds until the next checkpoint. An `every` of 0 asks for no pause at all."""
    return every and max(every, writing_time / CHECKPOINT_SHARE)
