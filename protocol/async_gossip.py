"""Asynchronous gossip: once under way a node never waits, and combines whatever has arrived lately.

A change is of use only to those who have the model before it. So where changes cross, a node trains on by itself
until its live neighbours have what it offered last. Otherwise a slow link would only ever carry whole models.
"""

from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from .effects import Blob
from .gossip import Gossip
from .messages import Status
from .peers import Peer, Peers
from .rules import Plan, Saved
from .transfer import Transfers


class AsyncGossip(Gossip):
    def __init__(self, peers: Peers, transfers: Transfers, plan: Plan, saved: Saved) -> None:
        super().__init__(peers, transfers, plan, saved)
        self._newest: dict[str, tuple[Blob, int]] = {}
        """Each neighbour's newest model, and the own round in which it arrived."""
        self._fetched: dict[str, int] = {}
        self._under_way = False
        self._published_at = peers.now

    def advance(self) -> None:
        self._fetch_newest()
        super().advance()

    def _wants(self, peer: Peer) -> bool:
        return peer.alive and peer.name in self._mixing and peer.name not in self._skip

    def _fetch_newest(self) -> None:
        wanted = list(filter(self._wants, self._neighbours(self._mixing)))
        for name in self.transfers.fetches.keys() - {peer.name for peer in wanted}:
            self.transfers.cancel(name)
        for peer in wanted:
            if blob := self.transfers.take(peer.name):
                self._newest[peer.name], self._fetched[peer.name] = (blob, self.round), blob.offer.id
            if peer.status and peer.status.offers and peer.name not in self.transfers.fetches and not self.finished:
                offer = peer.status.offers[-1]
                if offer.id != self._fetched.get(peer.name) and not self.transfers.has_failed(peer.name, offer):
                    self.transfers.start(peer.name, offer)

    def _release(self) -> None:
        for round in sorted(self.updates)[:-1]:
            del self.updates[round]

    def owes(self, round: int) -> bool:
        return False

    def offered_to(self, peer: Peer) -> Iterable[Blob]:
        if peer.name not in self._mixing:
            return []
        if self._published and self.rules.sends_changes:
            return [self._published] if self._published.offer.round else []
        return list(self.updates.values())[-1:]

    def _may_publish(self) -> bool:
        statuses = ((peer.status, self.offered_to(peer)) for peer in self._neighbours(self._mixing) if peer.alive)
        is_awaited = any(
            status and status.has not in (None, blob.offer.id) for status, offered in statuses for blob in offered
        )
        if is_awaited and self.round < self.rules.rounds and not self._overdue(self._published_at):
            return False
        self._published_at = self.peers.now
        return True

    def _has(self, peer: Peer) -> int | None:
        if self.finished or not self._wants(peer):
            return None
        offers = peer.status.offers if peer.status else ()
        failed = (offer.id for offer in offers if self.transfers.has_failed(peer.name, offer))
        return next(failed, self._fetched.get(peer.name, 0))

    def status_for(self, peer: Peer) -> Status:
        status = super().status_for(peer)
        return replace(status, has=self._has(peer)) if self.rules.sends_changes else status

    def news(self) -> Hashable:
        return super().news(), self.rules.sends_changes and tuple(self._fetched.values())

    def _holding_back(self) -> dict[str, str]:
        return {} if self._under_way else super()._holding_back()

    def _others_round(self) -> int:
        # Being behind is normal here. Only a node that comes back into a run under way skips rounds.
        return super()._others_round() if self.peers.rejoined and not self._under_way else 0

    def _begin(self) -> None:
        super()._begin()
        self._under_way = True

    def _is_fresh(self, blob: Blob, arrived: int) -> bool:
        """A neighbour's last model never goes stale, or a slow node would end its run alone."""
        return self.round - arrived <= self.rules.staleness or blob.offer.round == self.rules.rounds

    def _open(self) -> None:
        own = self.updates.get(self.round)
        if own and self._published and own.offer.id != self._published.offer.id:
            self._newest = {name: (blob, arrived + 1) for name, (blob, arrived) in self._newest.items()}  # none ages
            self._collect({self.name: self._mixing[self.name]}, {self.name: own}, withheld=True)
            return
        self._newest = {
            name: (blob, arrived)
            for name, (blob, arrived) in self._newest.items()
            if name in self._mixing and name not in self._skip and self._is_fresh(blob, arrived)
        }
        at_hand = {name: blob for name, (blob, _) in self._newest.items()} | {self.name: own}
        self._collect({name: self._mixing[name] for name in at_hand}, at_hand)
