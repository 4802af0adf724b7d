"""Error feedback: what compression leaves out of an update is the node's residual, and is added to its next update.

A node has trained from `start` to y. The others get base + Q(target - base), where target = y + residual, and the
difference between the target and that is the new residual.

Under a leader the base is the last outcome. The next one is compressed too, and the leader may keep no state. So
wherever the outcome did not move, each node adds what it sent back to its residual, as in gTop-k (Shi et al., 2019).

In gossip the base is the node's public copy, which is what it sent last, as in CHOCO-SGD (Koloskova et al., 2019). Then
target - base has two parts: the node's own progress y - start + residual, and the pull start - base of its neighbours.
Where top-k leaves an entry out, only the progress enters the residual. The pull is there again in the next round, and
counting it twice makes the public copies oscillate.
"""

import torch

from ....methods.base import Site
from ....methods.common.tensors.weights import Layout, Weights
from .codec import Codec
from .quantisers import quantiser_for

PULL = 0.5
"""How far top-k takes an entry of the public copy towards the neighbours' copies, which are out of date themselves."""

# The keys of `Compressor.memory`. Checkpoints store these strings, so they must not change.
RESIDUAL = "owed"
NEXT_RESIDUAL = "remainder"  # takes the residual's place once the update has counted
UPDATE, SENT, BASE = "own", "sent", "base"  # this round's update, what the others got of it, and its base
CAUGHT_UP = "caught up"


def codec_for(setting: str | None, layout: Layout) -> Codec | None:
    """Return the codec for `--compress`, or None if that is off or would make these models no smaller."""
    codec = Codec(layout, quantiser_for(setting)) if setting else None
    return codec if codec and codec.size < layout.size else None


class Compressor:
    """One node's codec and residual. A model that cannot be packed, such as one with a NaN, is sent whole."""

    def __init__(self, codec: Codec, site: Site) -> None:
        self._codec, self._site, self._has_leader = codec, site, site.mode == "leader"
        self._spans = [span for span in codec.spans if span.quantiser and not span.is_extra]
        self._sparse = (
            [] if self._has_leader else [span for span in self._spans if span.quantiser and span.quantiser.is_sparse]
        )
        self.is_sparse = any(span.quantiser and span.quantiser.is_sparse for span in self._spans)
        self.memory: dict[str, Weights] = {}
        """What a checkpoint must keep."""

    def pack(self, weights: Weights, base: Weights) -> tuple[Weights, memoryview | None]:
        """Compress with no error feedback. Returns what the others will get, and its packed form if it has one."""
        return self._codec.pack(weights, base) or (weights, None)

    def send(self, update: Weights, base: Weights) -> tuple[Weights, memoryview | None]:
        """Add the residual to the update. Returns what the others will get, and its packed form if it has one."""
        if CAUGHT_UP in self.memory:  # its public copy is far behind, and would hold the others back for long
            self.memory = {UPDATE: update}
            return update, None
        self.memory = self.memory | {UPDATE: update}
        start, target = self._site.start, update.clone()
        if residual := self.memory.get(RESIDUAL):
            for span in self._spans:
                span.put(span.of(update) + span.of(residual), target)
        for span in self._sparse:
            span.put(span.of(target) - (1 - PULL) * (span.of(start) - span.of(base)), target)
        if (packing := self._codec.pack(target, base)) is None:
            # Keep the residual for a later round, unless it is what cannot be packed.
            self.memory = (self._only_residual() if update.fault() or base.fault() else {}) | {UPDATE: update}
            return update, None
        sent, next_residual = packing[0], target
        for span in self._spans:
            got = span.of(sent)
            if span in self._sparse:
                before = span.of(base)
                got = torch.where(got == before, before.lerp(span.of(start), PULL), got)
            span.put(span.of(target) - got, next_residual)
        self.memory |= {NEXT_RESIDUAL: next_residual, SENT: sent, BASE: base}
        return packing

    def send_unusable(self, update: Weights) -> tuple[Weights, None]:
        """Send whole an update that everyone will drop, and leave the residual as it is."""
        self.memory = self._only_residual() | {UPDATE: update}
        return update, None

    def as_sent(self, trained: Weights) -> Weights:
        """Return the own model as the others see it. Methods must mix that, for the public copies' lags to cancel."""
        if not self._sparse or SENT not in self.memory:
            return trained
        shown = trained.clone()
        for span in self._sparse:
            span.put(span.of(trained) - span.of(self.memory[UPDATE]) + span.of(self.memory[SENT]), shown)
        return shown

    def _only_residual(self) -> dict[str, Weights]:
        return {RESIDUAL: self.memory[RESIDUAL]} if RESIDUAL in self.memory else {}

    def settle(self, outcome: Weights, counted: bool) -> None:
        """Update the residual at the end of a round. Under a leader, an update that did not count leaves it alone."""
        memory = self.memory
        if self._sparse and UPDATE not in memory:
            self.memory = {CAUGHT_UP: outcome}
        elif SENT not in memory or (self._has_leader and not counted):
            self.memory = self._only_residual()
        elif self._has_leader:
            residual = memory[NEXT_RESIDUAL].clone()
            for span in self._spans:
                before = span.of(memory[BASE])
                unapplied = torch.where(span.of(outcome) == before, span.of(memory[SENT]) - before, 0)
                span.put(span.of(residual) + unapplied, residual)
            self.memory = {RESIDUAL: residual}
        else:
            self.memory = {RESIDUAL: memory[NEXT_RESIDUAL]}
