"""The errors that Covey explains to its user instead of showing a traceback."""


class CoveyError(Exception):
    """Something failed for a reason that the message gives in full."""

    exit_status = 1


class InputError(CoveyError):
    """Bad usage, config or data. The message names the file, the place and the fix."""

    exit_status = 2


def missing_extra(purpose: object, extra: str) -> InputError:
    """It names the clone, since `covey` on a package index may be somebody else's."""
    return InputError(f"{purpose} needs the {extra} extra; in your clone of Covey, run: pip install '.[{extra}]'")
