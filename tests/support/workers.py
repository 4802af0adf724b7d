"""Real workers in one process, with a test in the place of the protocol."""

from itertools import count

from covey.node.learning.worker import Worker
from covey.node.storage.keys import SecretKey
from covey.protocol.effects import Adopt, Blob, Close, Combine, Feed, Train
from covey.protocol.messages import Offer


class Workers:
    """Drives a `Federation`'s learners through their workers. In leader mode the first node leads."""

    def __init__(self, federation):
        self.federation, self.names, self.drops = federation, federation.names, []
        self.keys = {name: SecretKey() for name in self.names}
        self.workers = {name: self.worker(name) for name in self.names}
        self.round, self.updates, self.outcomes, self.adopted = 0, {}, {}, {}
        self._ids = count(1)

    def worker(self, name):
        learner = self.federation.learners[name]
        return Worker(learner, self.keys[name], lambda: None, lambda *drop: self.drops.append(drop))

    def blob(self, payload):
        return Blob(Offer(next(self._ids), self.round, len(payload.data)), payload.data, payload.metadata)

    def _combine(self, name, senders, adopters):
        worker = self.workers[name]
        for sender in sorted(senders):
            worker.hand(Feed(sender, self.updates[sender], 1.0, False))
        worker.hand(Close())
        previous = self.outcomes[name].metadata if self.outcomes else {}
        keys = {adopter: self.keys[adopter].public for adopter in adopters}
        return self.blob(worker.combine(Combine(self.round, previous), keys))

    def step(self, arriving=None):
        """One round, in which only these nodes' updates reach another node or the leader. Returns the events."""
        self.round += 1
        arriving = set(self.names if arriving is None else arriving)
        self.updates = {name: self.blob(worker.train(Train(self.round))[0]) for name, worker in self.workers.items()}
        if leader := self.names[0] if self.federation.config.mode == "leader" else None:
            self.outcomes = dict.fromkeys(self.names, self._combine(leader, arriving, self.names))
        else:
            self.outcomes = {name: self._combine(name, arriving | {name}, [name]) for name in self.names}
        for name, worker in self.workers.items():
            self.adopted[name] = worker.adopt(Adopt(self.outcomes[name], self.updates[name].offer.id, leader))
        return {name: adopted.event for name, adopted in self.adopted.items()}
