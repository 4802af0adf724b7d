"""The errors that Covey explains to its user instead of showing a traceback."""


class CoveyError(Exception):
    """Something failed for a reason that the message gives in full."""

    exit_status = 1


class InputError(CoveyError):
    """Bad usage, config or data. The message names the file, the place and the fix."""

    exit_status = 2
