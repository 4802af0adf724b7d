"""Checkpoints between the steps of a round, as a training loop sees them."""

from collections.abc import Iterator, Sequence

from ....tasks.common.batching.batches import Batch
from ....tasks.common.batching.own_loop import Stateful
from ..random_state import random_state, set_random_state
from ..site import Site
from .round_batches import RoundBatches


def resumable_groups(site: Site, batches: RoundBatches, stateful: Sequence[Stateful]) -> Iterator[list[Batch]]:
    """Yield the round's groups of batches, and checkpoint after an optimiser step whenever that is due.

    After a restart it first restores the node and the `stateful` objects, and yields only the groups that were left.
    """
    progress = site.progress
    if (saver := progress.saver) is None:
        yield from batches.groups()
        return
    saved = saver.resume()
    groups = batches.groups(saved and saved["batches"], checkpointed=True)
    if saved:
        for own, state in zip(stateful, saved["stateful"], strict=True):
            own.load_state_dict(state)
        progress.rates = saved["rates"]
        set_random_state(saved["random"], site.device)
    for group in groups:
        steps = progress.steps
        yield group
        # Without a step, the gradients may be half accumulated.
        if progress.steps != steps and saver.is_due() and batches.may_have_more():
            state = {"batches": batches.state_dict(), "stateful": [own.state_dict() for own in stateful]}
            saver.save(state | {"rates": progress.rates, "random": random_state(site.device)})
