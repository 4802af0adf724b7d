"""Limits for tests of a stop, to be set in the new process."""

from covey.node.daemon import slow_stop, supervision, watchdog


def only_a_stop_ends_a_silent_daemon():
    watchdog.SHORT_LIMIT, watchdog.LONG_LIMIT, supervision.PROBE_SECONDS, slow_stop.QUIET_SECONDS = 0, 1e6, 1, 0
