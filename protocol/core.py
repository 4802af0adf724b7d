"""One node's side of the protocol, as a state machine: events and the time go in, effects come out.

The driver passes in messages with `receive` and the worker's results through `rounds`, then calls `poll` and carries
out what it returns. It also calls `poll` once `pause` seconds have gone by.
"""

from collections.abc import Hashable

from msgspec.structs import replace

from .async_gossip import AsyncGossip
from .bases import Bases
from .effects import Effect, Exit, RecordVote, VerifyRoster
from .gossip import Gossip
from .leader import LeaderRounds
from .messages import Chunk, Envelope, Gone, Hello, Job, RosterUpdate, Status, Want
from .peers import FIRST_RETRY, TICK, Peer, Peers
from .reasons import Reason
from .rounds import Rounds
from .rules import Plan, Rules, Saved
from .transfer import Transfers


class Core:
    def __init__(
        self, name: str, boot: int, rules: Rules, plan: Plan, saved: Saved, vote: RecordVote, now: float
    ) -> None:
        self._clock = now
        self._peers = peers = Peers(name, boot, rules, 0.0)
        self._transfers = Transfers(peers, Bases(rules, saved))
        self.rounds: Rounds
        if rules.mode == "leader":
            self.rounds = LeaderRounds(peers, self._transfers, plan, saved, vote)
        else:
            self.rounds = (AsyncGossip if rules.mode == "async" else Gossip)(peers, self._transfers, plan, saved)
        self._members = frozenset(plan.members)
        self._next_tick = 0.0
        self._news: Hashable = None
        self._to_answer: dict[str, Peer] = {}
        self._decreed_at: dict[str, float] = {}
        self.pause = FIRST_RETRY

    def _set_time(self, now: float) -> None:
        """The core's own clock stands still while this node is frozen or starved, so that it blames nobody for that."""
        self._peers.now += min(now - self._clock, 2 * TICK)
        self._clock = now

    def receive(self, envelope: Envelope, data: bytes | memoryview, now: float) -> None:
        """The driver has checked that the envelope comes from its sender."""
        self._set_time(now)
        peers, message = self._peers, envelope.message
        if envelope.sender not in self._members or envelope.sender == peers.name or self.rounds.exited:
            return
        peer = peers[envelope.sender]
        if isinstance(message, Hello):
            peers.hear_hello(peer, envelope, message)
            self._to_answer[peer.name] = peer
            return
        if envelope.boot != peer.boot:
            if peers.now - peer.greeted_at >= FIRST_RETRY:
                peers.greet(peer, answer=True)
            return
        if isinstance(message, Status) and not self.rounds.believes(message):
            return
        peers.hear(peer, envelope)
        match message:
            case Status() if peers.hear_status(peer, envelope, message):
                self.rounds.hear_status(peer, message)
                if message.ballot or peer.told is None:
                    self._to_answer[peer.name] = peer
                self._pass_on_plan(peer, message)
            case Want():
                self._transfers.serve(peer, message, self.rounds.offered_to(peer))
            case Chunk():
                self._transfers.hear_chunk(peer, message, data)
            case Gone():
                self._transfers.hear_gone(peer, message)
            case RosterUpdate():
                peers.effects.append(VerifyRoster(peer.name, bytes(data)))

    def unreachable(self, name: str) -> None:
        """The link to this peer is down. Say so for a failed send, and a few times a second while it stays down."""
        self._peers.unreachable(self._peers[name])

    def absences(self) -> dict[str, Reason]:
        """The peers that this node has dealings with but does without, and why."""
        return {peer.name: reason for peer in self._peers.contacts if (reason := peer.why_inactive)}

    def peers_longest_step(self, job: Job) -> int | None:
        """The longest step of this job at any peer, in seconds, or None if no peer has completed the job."""
        reports = [peer.status.longest_steps for peer in self._peers.contacts if peer.status]
        return max((report[job] for report in reports if job in report), default=None)

    def replan(self, plan: Plan) -> None:
        self.rounds.plan, self._members = plan, frozenset(plan.members)
        self._peers.expel(plan.members)

    def _pass_on_plan(self, peer: Peer, status: Status) -> None:
        plan, now = self.rounds.plan, self._peers.now
        if (
            status.plan < plan.version
            and now >= self._decreed_at.get(peer.name, float("-inf")) + self._peers.rules.timeout / 5
        ):
            self._decreed_at[peer.name] = now
            self._peers.send(peer, RosterUpdate(), plan.signed)

    def poll(self, now: float) -> list[Effect]:
        self._set_time(now)
        peers = self._peers
        if self.rounds.exited:
            return []
        ticks = peers.now >= self._next_tick
        if ticks:
            peers.tick()
            self._transfers.tick()
        watched = peers.watched
        self.rounds.advance()
        self.rounds.leave_if_stuck()
        news = self.rounds.news(), self.rounds.exited, self.rounds.stuck
        if ticks or news != self._news or watched != peers.watched:
            self._speak_to_all(news != self._news)
            self._news = news
            # News may bring the tick forward but never puts it off, or a node in quick rounds would notice no death.
            self._next_tick = min(float("inf") if ticks else self._next_tick, peers.now + self.pause * 0.9)
        for peer in self._to_answer.values():
            if peer.boot is not None and (peer.name in peers.watched or peer.watches_until > peers.now):
                self._tell(peer)
        self._to_answer.clear()
        if self.rounds.exited:
            peers.effects.append(Exit(self.rounds.failure))
        effects, peers.effects = peers.effects, []
        return effects

    def _speak_to_all(self, has_news: bool) -> None:
        peers = self._peers
        self.pause = TICK
        for peer in peers.contacts:
            if peer.boot is None:
                if peers.now - peer.greeted_at >= peer.retry:
                    peers.greet(peer, answer=True)
                    peer.retry = min(peers.beat(peer), peer.retry * 1.5)
                self.pause = min(self.pause, peer.retry)
            elif peers.now - peer.sent_at >= peers.beat(peer):
                self._tell(peer, repeat=True)
            elif has_news or peer.told is None:
                self._tell(peer)

    def _tell(self, peer: Peer, repeat: bool = False) -> None:
        rounds = self.rounds
        status = replace(
            rounds.status_for(peer),
            plan=rounds.plan.version,
            watching=peer.name in self._peers.watched,
            leaving=rounds.exited and rounds.finished,
            stuck=rounds.stuck,
            longest_steps=rounds.longest_steps,
        )
        if repeat or status != peer.told:
            peer.told, peer.sent_at = status, self._peers.now
            self._peers.send(peer, status)
