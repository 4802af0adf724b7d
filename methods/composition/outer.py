"""What the built-in outer optimisers share: the pseudo-gradient, and state in `Outcome.carried`.

The pseudo-gradient is the round's change, d = aggregate - start. In gossip each node has its own d and its own state,
and on a full graph those are the leader's. On other graphs d also holds the neighbours' pull, which makes this the
quasi-global momentum of Lin et al. (2021).
"""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from ..base import Outcome, OuterOptimiser, Site
from ..common.tensors.weights import Kind, widen

STATE = "outer optimiser"
"""The key of the optimiser's state in `carried`."""
FLOATS_AT_ONCE = 1 << 18


class ElementwiseOptimiser(OuterOptimiser):
    """Steps each trainable number by a function of its change in this round and of its own moments."""

    moments: ClassVar[tuple[str, ...]]
    """The names of the state tensors, which begin as zeros. The first is the momentum."""

    @abstractmethod
    def step(self, change: Tensor, *moments: Tensor) -> Tensor:
        """Update the moments in place, and return a new tensor: what to add to the round's first weights."""

    def apply(self, site: Site, outcome: Outcome) -> Outcome:
        state = site.carried.get(STATE)
        # The change of a gossip node that has not trained is all that it missed, and is no gradient.
        is_catching_up = site.mode != "leader" and site.weights.buffer is site.start.buffer
        if not outcome.used or is_catching_up:
            return replace(outcome, carried=(outcome.carried or site.carried) | ({STATE: state} if state else {}))
        weights = outcome.weights.clone()
        starts, targets = site.start.blocks(Kind.TRAINABLE), weights.blocks(Kind.TRAINABLE)
        state = state or {name: [torch.zeros_like(widen(block)) for block in starts] for name in self.moments}
        pieces = list(zip(*map(_pieces, (starts, targets, *(state[name] for name in self.moments))), strict=True))
        if site.mode == "async":
            _restart_if_opposed(pieces)
        for start, target, *moments in pieces:
            target.copy_(self.step(_change(start, target), *moments).add_(start))
        return replace(outcome, weights=weights, carried=outcome.carried | {STATE: state})


def _pieces(blocks: list[Tensor]) -> list[Tensor]:
    """Split the blocks into views small enough that temporary tensors stay in the cache."""
    return [piece for block in blocks for piece in block.split(FLOATS_AT_ONCE)]


def _change(start: Tensor, target: Tensor) -> Tensor:
    return widen(target) - widen(start)


def _restart_if_opposed(pieces: list[tuple[Tensor, ...]]) -> None:
    """Zero the momentum if the change points against it (O'Donoghue and Candes, 2015).

    Stale models pull a node back to where it was some rounds ago. With momentum, that delay makes it swing ever wider.
    """
    if sum(float(_change(start, target).dot(momentum)) for start, target, momentum, *_ in pieces) < 0:
        for _, _, momentum, *_ in pieces:
            momentum.zero_()
