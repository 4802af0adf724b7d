"""Asynchronous gossip: once under way a node never waits, and combines whatever has arrived lately."""

from collections.abc import Iterable

from .effects import Blob
from .gossip import Gossip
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

    def advance(self) -> None:
        self._fetch_newest()
        super().advance()

    def _fetch_newest(self) -> None:
        wanted = [peer for peer in self._neighbours(self._mixing) if peer.alive and peer.name not in self._skip]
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
        return list(self.updates.values())[-1:] if peer.name in self._mixing else []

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
        self._newest = {
            name: (blob, arrived)
            for name, (blob, arrived) in self._newest.items()
            if name in self._mixing and name not in self._skip and self._is_fresh(blob, arrived)
        }
        at_hand = {name: blob for name, (blob, _) in self._newest.items()} | {self.name: self.updates.get(self.round)}
        self._collect({name: self._mixing[name] for name in at_hand}, at_hand)
