"""What the core asks its driver to do. The driver does these in order."""

from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from .messages import Envelope, Offer


@dataclass(frozen=True, eq=False)
class Blob:
    """A model as the protocol sees it: bytes that never change, and metadata that it does not read."""

    offer: Offer
    data: memoryview
    metadata: dict[str, Any] = field(default_factory=dict)
    packed: memoryview | None = None
    """There is one exactly if the offer has a packing."""

    def form(self, id: int) -> memoryview | None:
        """The bytes that are fetched under this id, if they are this model's."""
        if id == self.offer.id:
            return self.data
        return self.packed if self.offer.packing and id == self.offer.packing.id else None

    def whole(self) -> "Blob":
        """The same model without its packed form."""
        return Blob(replace(self.offer, packing=None), self.data, self.metadata) if self.offer.packing else self


@dataclass(frozen=True, eq=False)
class Payload:
    """A model that the worker has made, before the protocol gives it an offer."""

    data: memoryview
    metadata: dict[str, Any] = field(default_factory=dict)
    packed: memoryview | None = None
    skip: frozenset[str] = frozenset()
    """Of an outcome: the neighbours whose models are not to be fetched in the next round."""


@dataclass(frozen=True)
class Send:
    """May be dropped."""

    to: str
    envelope: Envelope
    data: bytes | memoryview | None = None
    round: int | None = None
    """For a chunk, the round that its model belongs to."""


@dataclass(frozen=True)
class Train:
    """Answer with `trained`. In a compressed run, the update is packed against `base`."""

    round: int
    base: memoryview | None = None


@dataclass(frozen=True)
class Combine:
    """Feeds follow, and then one `Close`. `previous` holds the metadata of the outcome that the round began with."""

    round: int
    previous: dict[str, Any]
    base: memoryview | None = None
    """What to pack the outcome against, if it is to be sent in a compressed run."""


@dataclass(frozen=True)
class Feed:
    """There is no blob for the own model when catching up."""

    name: str
    blob: Blob | None
    mixing: float
    holds_room: bool
    """If so, other updates wait for its room: answer with `consumed` once it is no longer needed."""


@dataclass(frozen=True)
class Close:
    """Answer with `combined`, or with `abandoned` if the result is not wanted."""

    wanted: bool = True


@dataclass(frozen=True)
class Adopt:
    """Answer with `adopted`. `update` is the id of the own update whose fate this outcome settles."""

    outcome: Blob
    update: int | None
    leader: str | None = None


@dataclass(frozen=True)
class RecordVote:
    """Must be on disk before any later effect is carried out."""

    term: int
    voted_for: str | None


@dataclass(frozen=True)
class Store:
    """Put this outcome on disk now, to be `held` after a crash, and answer with `stored(token)`."""

    token: int
    outcome: Blob
    term: int


@dataclass(frozen=True)
class Consider:
    """A member passed on a plan. If its signature holds and it is newer, answer with `replan`."""

    sender: str
    signed: bytes


@dataclass(frozen=True)
class Log:
    event: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Exit:
    """The run is over for this node. With a `failure`, it has given up."""

    failure: str | None = None


Effect = Send | Train | Combine | Feed | Close | Adopt | RecordVote | Store | Consider | Log | Exit
