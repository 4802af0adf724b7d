"""Rounds under a leader.

The leader samples nodes, collects their updates, combines them and offers the outcome. Everyone fetches it, but adopts
it only once a majority of the voters hold it, so the next leader is sure to hold it too. A new leader first proposes
its newest outcome again under its own term. The last round's outcome counts as held only when it is on disk, so even
a crash of every node cannot lead to two final models.

A voter whose trainer is stuck gives up the lead, but goes on voting and holding outcomes, which needs no trainer.
"""

import random
from collections.abc import Hashable, Iterable
from typing import Any

from ..seeds import derive_seed
from .collection import Prospect
from .effects import Blob, LeaderElected, RecordVote, Store
from .election import MAX_LEAP, Election, ballot_of
from .messages import MAX_REASON, Orders, Role, Stamp, Status
from .peers import Peer, Peers
from .reasons import Cause, Reason
from .rounds import Rounds
from .rules import Plan, Saved
from .transfer import Transfers


class LeaderRounds(Rounds):
    def __init__(self, peers: Peers, transfers: Transfers, plan: Plan, saved: Saved, vote: RecordVote) -> None:
        super().__init__(peers, transfers, plan, saved)
        self._held, self._held_term = saved.held or saved.adopted, saved.held_term
        self._holdings, self._stored_holding = 0, 0
        self._due: tuple[Blob, str] | None = None
        """A committed outcome that awaits the worker, and who led its round."""
        self.election = Election(peers, plan.voters, vote, self._stamp)
        self._known_leader: tuple[str | None, int] = (None, 0)
        self._collecting: tuple[str | None, int] = (None, 0)
        self._watching: Hashable = None
        self._aborted: str | None = None
        self._aborted_at = 0.0
        self._forget_round()
        self._name_bases()

    @property
    def _base(self) -> Blob | None:
        return self.outcome if self.rules.codec else None

    def _name_bases(self) -> None:
        """Updates and the next outcome are packed against an outcome, so a leader needs no model for each client."""
        self.transfers.common_bases = self._held, self.outcome

    def _forget_round(self) -> None:
        """Reset what only a leader has."""
        self._committed = self._has_combined = False
        self._sample: frozenset[str] | None = None
        self._successor: str | None = None
        self._opened_at = self.peers.now

    def _stamp(self) -> Stamp:
        return self._held_term, self._held.offer.round

    @property
    def _leads(self) -> bool:
        return self.election.role == Role.LEADER

    @property
    def _stored(self) -> bool:
        return self._stored_holding == self._holdings

    def _hold(self, outcome: Blob) -> None:
        self._held, self._held_term = outcome, self.election.term
        self._holdings += 1
        self._name_bases()
        if outcome.offer.round >= self.rules.rounds:
            self.peers.effects.append(Store(self._holdings, outcome, self._held_term))

    def stored(self, token: int) -> None:
        self._stored_holding = token

    def believes(self, status: Status) -> bool:
        return status.ballot is not None and status.ballot.term <= self.election.term + MAX_LEAP

    def hear_status(self, peer: Peer, status: Status) -> None:
        if status.ballot:
            self.election.hear(peer, status.ballot)
        if status.orders:
            self.transfers.forgive(peer.name)  # an outcome must be had, so a failed fetch is tried again at each beat
        if status.aborted and peer.name == self.election.leader:
            self.abort(status.aborted)

    def abort(self, error: str) -> None:
        """A leader stays until its followers have heard why and left, or they would elect the next to fail."""
        self._aborted, self._aborted_at = error[:MAX_REASON], self.peers.now

    def advance(self) -> None:
        if self._aborted:
            is_needed = self._leads and any(peer.alive for peer in self._followers())
            if not is_needed or self.peers.now - self._aborted_at > self.rules.timeout:
                super().abort(self._aborted)
            return
        self._elect()
        leader = self.election.leader
        if self._leads:
            self._commit()
        elif leader is not None:
            self._follow(self.peers[leader])
        self._work()
        if self._leads and self._committed:
            self._lead()
        self._watch()
        if not self.finished:
            self._give_up_on(self._why_no_leader() if leader is None else self._why_no_quorum())
        elif not self.busy and self._may_leave():
            self._exit()

    def _why_no_leader(self) -> Reason:
        voters = self.plan.voters
        if all(self.stuck if name == self.name else self.peers[name].stuck for name in voters):
            return Reason(Cause.VOTERS_STUCK)
        others = [self.peers[name] for name in voters if name != self.name]
        reachable = len(voters) - sum(not (peer.alive and peer.status) for peer in others)
        if 2 * reachable > len(voters):
            return Reason(Cause.NO_WINNER)
        return Reason(Cause.TOO_FEW_VOTERS, reachable=reachable, voters=len(voters), needed=len(voters) // 2 + 1)

    def _why_no_quorum(self) -> Reason | None:
        if not self._leads or self._has_quorum():
            return None
        active = sum(map(self._is_active, self.plan.members))
        return Reason(Cause.NO_QUORUM, active=active, members=len(self.plan.members), quorum=self.rules.quorum)

    def _must_hand_on(self) -> bool:
        """Whether no active voter has an outcome as new as this node's, so that none would get its vote."""
        voters = [self.peers[name] for name in self.plan.voters if name != self.name]
        stamps = [ballot.stamp for peer in voters if peer.active and (ballot := ballot_of(peer))]
        return bool(stamps) and max(stamps) < self._stamp()

    def _elect(self) -> None:
        election = self.election
        election.voters, election.may_lead = self.plan.voters, not self.stuck or self._must_hand_on()
        election.advance()
        if (election.leader, election.term) == self._known_leader:
            return
        if election.leader is not None:
            self.peers.log(LeaderElected(election.leader, election.term))
        self._known_leader = election.leader, election.term
        if self.collection and not self.collection.closed:
            self.collection.close(wanted=False)
        for name in list(self.transfers.fetches):
            self.transfers.cancel(name)
        self._forget_round()
        if self._leads:
            self._hold(self._held)

    def _watch(self) -> None:
        election = self.election
        watching = election.seeks_voters, election.leader, self.plan.version
        if watching != self._watching:
            self._watching = watching
            followed = [election.leader] if election.leader is not None else []
            self.peers.watch(
                self.plan.members if self._leads else election.voters if election.seeks_voters else followed
            )

    def _orders(self) -> Orders | None:
        """What the leader, which may be this node, asks of this node."""
        if self._leads:
            return self._orders_for(self.name)
        status = self.peers[self.election.leader].status if self.election.leader is not None else None
        return status.orders if status else None

    def _orders_for(self, name: str) -> Orders:
        return Orders(self._held.offer, self._committed, name in (self._sample or ()), name == self._successor)

    def _follow(self, leader: Peer) -> None:
        if (orders := self._orders()) is None:
            return
        # A fetch that is under way is finished first, or a slow link would never bring any outcome.
        blob = self.transfers.take(leader.name)
        if blob and (self.election.term, blob.offer.round) >= self._stamp():
            if orders.outcome.id != blob.offer.id and orders.outcome.round > blob.offer.round:
                self._due = blob, leader.name  # the leader has built on it, so it was committed
            self._hold(blob)
        if orders.outcome.id != self._held.offer.id:
            has_failed = self.transfers.has_failed(leader.name, orders.outcome)
            if leader.name not in self.transfers.fetches and not has_failed and orders.outcome.size == self.rules.size:
                self.transfers.start(leader.name, orders.outcome, is_outcome=True)
            return
        if self._held_term != self.election.term:
            self._hold(self._held)
        if orders.committed:
            self._due = self._held, leader.name
        if orders.take_over and not self.busy and self.outcome is self._held:
            self.election.stand()
            self._elect()

    def _work(self) -> None:
        """Give the worker its next job as a follower. The leader is one too."""
        if self.busy:
            return
        due, self._due = self._due, None
        if due and due[0].offer.id != self.outcome.offer.id:
            self._adopt(*due)
        elif not self.updates and not self.finished:
            orders = self._orders()
            if orders and orders.train and orders.outcome.id == self.outcome.offer.id:
                self._train()

    def adopted(self) -> None:
        super().adopted()
        self.updates.clear()
        self._name_bases()

    def _holds_outcome(self, peer: Peer) -> bool:
        ballot = ballot_of(peer)
        if ballot is None or ballot.term != self.election.term or ballot.stamp != self._stamp():
            return False
        return ballot.stored or not self._holds_last

    @property
    def _holds_last(self) -> bool:
        return self._held.offer.round >= self.rules.rounds

    def _commit(self) -> None:
        if not self._committed and self.election.is_majority(self._holds_outcome, self._stored or not self._holds_last):
            self._committed, self._opened_at = True, self.peers.now
            self._due = self._held, self.name
        if self._committed and self._sample is None and not self._holds_last and not self._hands_over():
            self._draw_sample()

    def _is_active(self, name: str) -> bool:
        return name == self.name or self.peers[name].active

    def _has_quorum(self) -> bool:
        return self._sample is not None or sum(map(self._is_active, self.plan.members)) >= self.rules.quorum

    def _draw_sample(self) -> None:
        """The first active nodes of an order that the seed and the round fix."""
        if self._has_quorum() and not self._awaited_back():
            order = sorted(self.plan.members)
            random.Random(derive_seed(self.rules.seed, self._held.offer.round + 1, "sample")).shuffle(order)
            self._sample = frozenset([name for name in order if self._is_active(name)][: self.plan.sample_size])
            self._opened_at = self.peers.now

    def _hands_over(self) -> bool:
        """Whether the next round is left to the next voter. If it does not take over in time, this node goes on."""
        every, voters = self.rules.rotate_every, self.election.voters
        if not every or not self._has_combined or self._held.offer.round % every:
            return False
        at = voters.index(self.name)
        successor = next(filter(self._is_active, voters[at + 1 :] + voters[:at]), None)
        if successor is not None and self._successor is None:
            if self._lagging() and not self._overdue(self._opened_at):
                return True
            self._successor, self._opened_at = successor, self.peers.now
        if successor is None or self.peers.now - self._opened_at > self.rules.timeout:
            self._successor, self._has_combined = None, False
        return self._successor is not None

    def _followers(self) -> list[Peer]:
        return [self.peers[name] for name in self.plan.members if name != self.name]

    def _lagging(self) -> list[Peer]:
        """The active followers that have not adopted the newest outcome."""
        next_round = self._held.offer.round + 1
        return [
            peer for peer in self._followers() if peer.active and (not peer.status or peer.status.round != next_round)
        ]

    def _prospect_in(self, status: Status) -> Prospect:
        fitting = (offer for offer in status.offers if offer.base == self._held.offer.id)
        return next(fitting, Reason(Cause.WORKING, round=status.round))

    def _lead(self) -> None:
        if self._sample is None:
            return
        if not self.busy:
            at_hand = {self.name: self.updates[self.round]} if self.name in self._sample else {}
            self._collect(dict.fromkeys(self._sample, 1.0), at_hand)
            self._collecting = self._known_leader
        collection = self.collection
        if collection is None or collection.closed:
            return
        if self._awaited_back():
            self._opened_at = self.peers.now  # the deadline does not run while there is nobody to miss it
            return
        overdue = self._may_drop_stragglers(self._opened_at)
        collection.advance(self._prospect, not overdue or collection.assured(self._prospect) < self.rules.quorum)
        if collection.complete and collection.fed < self.rules.quorum:
            collection.close(wanted=False)
            for name in self._sample:
                self.transfers.forgive(name)
            self._sample = None
        elif collection.complete and (overdue or not self._lagging()):
            self._close(collection)

    def _accept(self, outcome: Blob, skip: frozenset[str]) -> None:
        if self._leads and self._collecting == (self.name, self.election.term):
            self._forget_round()
            self._has_combined = True
            self._hold(outcome)

    def _may_leave(self) -> bool:
        self.peers.end_joining()
        if self._leads:
            return self._committed and not self._lagging()
        if any(peer.status and peer.status.leaving and peer.status.orders for peer in self.peers.contacts):
            return True
        # Stay a while, to help elect a leader for those that have not finished.
        return self._blocked_for(self.election.leader is None) > 2 * self.rules.timeout

    def owes(self, round: int) -> bool:
        if not (self._leads and self._has_combined and round == self._held.offer.round):
            return False
        return not self.transfers.has_served(self._lagging(), self._held)

    def offered_to(self, peer: Peer) -> Iterable[Blob]:
        if self._leads:
            return [self._held]
        return self.updates.values() if peer.name == self.election.leader else []

    def status_for(self, peer: Peer) -> Status:
        ballot = self.election.ballot_for(peer, self._stored)
        if self._leads:
            return Status(self.round, ballot=ballot, orders=self._orders_for(peer.name), aborted=self._aborted)
        return Status(self.round, offers=tuple(update.offer for update in self.offered_to(peer)), ballot=ballot)

    def news(self) -> Hashable:
        election = self.election
        common = election.term, election.role, election.voted_for, election.leader, self._stamp()
        if self._leads:
            return common, self._committed, self._sample, self._successor, self._aborted
        return common, election.is_free, self._stored, self.round, len(self.updates)

    def role(self) -> dict[str, Any]:
        return {"role": self.election.role.name.lower(), "leader": self.election.leader, "term": self.election.term}

    def waiting(self) -> dict[str, Reason]:
        leader = self.election.leader
        if leader is None:
            others = [self.peers[name] for name in self.election.voters if name != self.name]
            return {peer.name: peer.why_silent for peer in others if not (peer.active and peer.status)}
        if not self._leads:
            if leader in self.transfers.fetches:
                return {leader: self.transfers.progress(leader)}
            return {} if self.busy else {leader: Reason(Cause.LEADING)}
        if not self._has_quorum():
            return {peer.name: peer.why_silent for peer in self._followers() if not peer.active}
        if awaited := self._awaited_back():
            return awaited
        lagging = {
            peer.name: Reason(Cause.FETCHING_OUTCOME) if peer.status else peer.why_silent for peer in self._lagging()
        }
        return lagging | (self.collection.waiting(self._prospect) if self.collection else {})

    def save(self) -> Saved:
        return Saved(self.outcome, tuple(self.updates.values()), held=self._held, held_term=self._held_term)
