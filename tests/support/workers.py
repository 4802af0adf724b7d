"""A view of a `Federation` whose `step` returns the round's events."""


class Workers:
    def __init__(self, federation):
        self.federation, self.drops, self.adopted = federation, federation.drops, federation.adopted
        self.outcomes, self.blob = federation.received, federation.blob
        federation.blob = lambda payload: self.blob(payload)

    def step(self, arriving=None):
        return self.federation.step(arriving=arriving).events
