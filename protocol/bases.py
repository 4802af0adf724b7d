"""In a compressed run: which model a node packs against, and which it keeps in order to unpack its peers' models.

Under a leader, updates and the next outcome are packed against the last outcome, so the leader needs no model for each
client. In gossip a node packs against its own previous update, and keeps the last one that it took from each neighbour.
"""

from collections.abc import Iterable

from .effects import Blob
from .messages import Packing
from .rules import Rules, Saved


class Bases:
    def __init__(self, rules: Rules, saved: Saved) -> None:
        self._has_leader, self._sends_changes = rules.mode == "leader", rules.sends_changes
        first = saved.adopted if self._has_leader else saved.base or saved.adopted
        self.own = first if rules.codec else None
        """What this node packs against; None without compression. It does not change while the worker has a job."""
        self._common = saved.adopted if self._sends_changes and not saved.adopted.offer.round else None
        """Any peer may have packed against this: the initial model in gossip, and the newest outcome under a leader."""
        if self._has_leader:
            self._common = saved.held or saved.adopted
        self._last_taken: dict[str, Blob] = {}

    @property
    def for_update(self) -> memoryview | None:
        return self.own.data if self.own else None

    @property
    def for_outcome(self) -> memoryview | None:
        """Only a leader's outcomes are sent, so only they are packed."""
        return self.for_update if self._has_leader else None

    @property
    def to_save(self) -> Blob | None:
        """Under a leader, the base is the adopted outcome, which a checkpoint has anyway."""
        return None if self._has_leader else self.own

    def packing(self, id: int) -> Packing:
        """Describe a model that the worker has just packed, and that is to be fetched under this id."""
        assert self.own
        return Packing(id, self.own.offer.id)

    def find(self, sender: str, packing: Packing) -> Blob | None:
        """Return the base that a peer's packed model was made against, if this node has it."""
        at_hand = self._last_taken.get(sender), self._common, self.own if self._has_leader else None
        return next((blob for blob in at_hand if blob and blob.offer.id == packing.base), None)

    def on_trained(self, update: Blob) -> None:
        if self.own and not self._has_leader:
            self.own = update

    def on_held(self, outcome: Blob) -> None:
        self._common = outcome

    def on_adopted(self, outcome: Blob) -> None:
        if self.own and self._has_leader:
            self.own = outcome

    def on_taken(self, sender: str, update: Blob) -> None:
        if self._sends_changes and not self._has_leader:
            self._last_taken[sender] = update.whole()

    def keep_only(self, neighbours: Iterable[str]) -> None:
        """Free the models of peers that are no longer neighbours."""
        for name in self._last_taken.keys() - neighbours:
            del self._last_taken[name]


class PacedOffer:
    """In compressed async gossip: the update on offer, which is the newest or the one before.

    A change is of use only to those who have the model before it. So a node offers the next only once its neighbours
    have fetched the last, and trains at most one round meanwhile. Otherwise a slow link would only carry whole models.
    """

    def __init__(self, bases: Bases, now: float) -> None:
        self._bases, self._update, self.since = bases, bases.own, now

    @property
    def updates(self) -> list[Blob]:
        """What is on offer: one update, or none before the first."""
        return [self._update] if self._update and self._update.offer.round else []

    @property
    def queued(self) -> Blob | None:
        """The newer update that waits for its turn."""
        return None if self._update is self._bases.own else self._bases.own

    def offer_queued(self, now: float) -> None:
        self._update, self.since = self._bases.own, now
