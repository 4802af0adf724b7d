"""What travels beside a model: the numbers from a method's `train`, and the `carried` and `feedback` of its outcome."""

import json
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import msgspec

from ...errors import CoveyError
from ...protocol.transfer import ATTACHMENT, MAX_ATTACHMENT

MAX_NOTES = 100_000
MAX_INLINE = 1 << 15
"""Longer notes are attached, and so cross in chunks that do not hold up heartbeats."""

Alone = Literal["unheard", "declined"]
"""Why no other node's model counted in a round: none that was usable arrived, or the run left them out by choice."""


class UnsendableError(CoveyError):
    """The method gave something that cannot be sent. It would do so on any node, so another leader is no remedy."""


class UpdateMetadata(msgspec.Struct):
    samples: int = 0
    notes: dict[str, float] = {}


class OutcomeMetadata(msgspec.Struct):
    carried: str = "{}"
    counted: dict[str, int] = {}
    """The id of each node's last update that counted. An entry stays, for a node that misses this outcome."""
    feedback: dict[str, bytes] = {}
    """Sealed, each to its node. An entry stays until it is replaced."""
    alone: dict[str, Alone] = {}
    """The nodes for which no other node's model counted in this round."""
    skip: list[str] = []
    """The neighbours that the method does not fetch in the next round."""


Notes = TypeVar("Notes", UpdateMetadata, OutcomeMetadata)


def write_metadata(notes: UpdateMetadata | OutcomeMetadata) -> dict[str, Any]:
    """Return the notes as the protocol takes them, or raise `UnsendableError` if they are too long."""
    packed = msgspec.msgpack.encode(notes)
    if len(packed) > MAX_ATTACHMENT:
        what = (
            "the names of the method's notes"
            if isinstance(notes, UpdateMetadata)
            else "the method's carried and feedback"
        )
        raise UnsendableError(
            f"{what} come to {len(packed) / 2**20:.1f} MiB, and the limit is {MAX_ATTACHMENT >> 20} MiB; "
            "send large state as tensors, in the method's extras"
        )
    return {ATTACHMENT: packed} if len(packed) > MAX_INLINE else msgspec.structs.asdict(notes)


def read_metadata(notes: dict[str, Any], kind: type[Notes]) -> Notes | None:
    """Return None if they are malformed."""
    try:
        if isinstance(packed := notes.get(ATTACHMENT), bytes):
            return msgspec.msgpack.decode(packed, type=kind)
        return msgspec.convert(notes, kind, builtin_types=(bytes,))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def as_json(value: Any, what: str) -> str:
    """Return a dict as JSON, or raise `UnsendableError` with the reason why it is none."""
    if not isinstance(value, dict):
        raise UnsendableError(f"the method's {what} is a {type(value).__name__}; give a dict of JSON values")
    try:
        return json.dumps(value, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise UnsendableError(
            f"the method's {what} is not JSON ({error}); use .tolist() or float(), or send tensors in its extras"
        ) from None


def check_judgements(judgements: Any) -> None:
    """Raise `UnsendableError` unless the event log can hold them."""
    try:
        msgspec.json.encode(judgements, enc_hook=float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UnsendableError(f"the method's judgements are not JSON ({error}); use .tolist() or float()") from None


def as_numbers(notes: Any) -> dict[str, float]:
    """Return what a method's `train` gave as floats, or raise `UnsendableError`."""
    if not isinstance(notes, Mapping):
        raise UnsendableError(
            f"the method's train() returned {type(notes).__name__}; return a dict of numbers, or {{}}"
        )
    if len(notes) > MAX_NOTES:
        raise UnsendableError(f"the method's train() returned {len(notes):,} numbers, and the limit is {MAX_NOTES:,}")
    numbers = {}
    for key, value in notes.items():
        try:
            numbers[str(key)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UnsendableError(
                f"the method's train() returned a {type(value).__name__} as {key!r:.40}; each note must be one number"
            ) from None
    return numbers
