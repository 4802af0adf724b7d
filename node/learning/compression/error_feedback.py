"""Error feedback: what compression keeps a node from sending in one round, it owes, and sends in a later one.

A node has trained from `start` to y. The others get base + Q(meant - base), where meant = y + owed, and the node then
owes the difference.

Under a leader the base is the last outcome. The next one is compressed too, and the leader may keep nothing. So
wherever the outcome did not move, the nodes owe again what they sent, as in gTop-k (Shi et al., 2019).

In gossip the base is the node's public copy, which is what it sent last, as in CHOCO-SGD (Koloskova et al., 2019). Then
meant - base has two parts: the node's own progress y - start + owed, and the pull start - base of its neighbours. Where
top-k leaves an entry out, only the progress is owed. The pull is there again in the next round, and owing it as well
makes the public copies swing ever wider.
"""

import torch

from ....methods.base import Site
from ....methods.common.weights import Layout, Weights
from .codec import Codec
from .quantisers import quantiser_for

PULL = 0.5
"""How far top-k takes an entry of the public copy towards the neighbours' copies, which are out of date themselves."""


def codec_for(setting: str | None, layout: Layout) -> Codec | None:
    """None if models cross as they are, as they also do when nothing in them can be made smaller."""
    codec = Codec(layout, quantiser_for(setting)) if setting else None
    return codec if codec and codec.size < layout.size else None


class Compressor:
    """One node's use of the codec. A model that gets no packed form, as one with a NaN, crosses whole."""

    def __init__(self, codec: Codec, site: Site) -> None:
        self._codec, self._site, self._is_led = codec, site, site.mode == "leader"
        self._spans = [span for span in codec.spans if span.quantiser and not span.is_extra]
        self._sparse = (
            [] if self._is_led else [span for span in self._spans if span.quantiser and span.quantiser.is_sparse]
        )
        self.memory: dict[str, Weights] = {}
        """What a checkpoint must keep."""

    def pack(self, weights: Weights, base: Weights) -> tuple[Weights, memoryview | None]:
        return self._codec.pack(weights, base) or (weights, None)

    def send(self, update: Weights, base: Weights) -> tuple[Weights, memoryview | None]:
        """What the others get of the node's own update."""
        if "caught up" in self.memory:  # its public copy is far behind, and would hold the others back for long
            self.memory = {"own": update}
            return update, None
        self.memory = self.memory | {"own": update}
        start, meant = self._site.start, update.clone()
        if owed := self.memory.get("owed"):
            for span in self._spans:
                span.put(span.of(update) + span.of(owed), meant)
        for span in self._sparse:
            span.put(span.of(meant) - (1 - PULL) * (span.of(start) - span.of(base)), meant)
        if (packing := self._codec.pack(meant, base)) is None:
            # Unless the debt itself is what cannot be packed, it stands until a later round.
            self.memory = (self._debt() if update.fault() or base.fault() else {}) | {"own": update}
            return update, None
        sent, remainder = packing[0], meant
        for span in self._spans:
            got = span.of(sent)
            if span in self._sparse:
                before = span.of(base)
                got = torch.where(got == before, before.lerp(span.of(start), PULL), got)
            span.put(span.of(meant) - got, remainder)
        self.memory |= {"remainder": remainder, "sent": sent, "base": base}
        return packing

    def send_unusable(self, update: Weights) -> tuple[Weights, None]:
        """An update that everyone will drop crosses whole, and changes nothing in what the node owes."""
        self.memory = self._debt() | {"own": update}
        return update, None

    def as_sent(self, trained: Weights) -> Weights:
        """The public copies make up for each other's lag, so a method must mix the node's own as the others see it."""
        if not self._sparse or "sent" not in self.memory:
            return trained
        shown = trained.clone()
        for span in self._sparse:
            span.put(span.of(trained) - span.of(self.memory["own"]) + span.of(self.memory["sent"]), shown)
        return shown

    def _debt(self) -> dict[str, Weights]:
        return {"owed": self.memory["owed"]} if "owed" in self.memory else {}

    def settle(self, outcome: Weights, counted: bool) -> None:
        """Under a leader an update that did not count is lost, as without compression, but no earlier debt is."""
        memory = self.memory
        if self._sparse and "own" not in memory:
            self.memory = {"caught up": outcome}
        elif "sent" not in memory or (self._is_led and not counted):
            self.memory = self._debt()
        elif self._is_led:
            owed = memory["remainder"].clone()
            for span in self._spans:
                before = span.of(memory["base"])
                stayed = torch.where(span.of(outcome) == before, span.of(memory["sent"]) - before, 0)
                span.put(span.of(owed) + stayed, owed)
            self.memory = {"owed": owed}
        else:
            self.memory = {"owed": memory["remainder"]}
