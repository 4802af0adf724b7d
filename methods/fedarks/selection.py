"""Knowledge Selection: a client weighs more the closer its change of features is in size to the global model's.

d_k = ||F(theta_k) - F(theta^(t-1))||,   g_k = ||F(theta^(t-1)) - F(theta^(t-2))||,   on the client's own probe
q_k = min(d_k / g_k, g_k / d_k),   p_k = q_k / sum_j q_j,   v_k = mu w_k^(t-1) + (1 - mu) p_k,   w_k = v_k / sum_j v_j
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...seeds import derive_seed
from ...settings import SettingError
from ...tasks.base import Json
from ...tasks.common.batching.steps import outputs_of
from ..base import Outcome, Site, Update
from ..common.layers import main_tensor
from ..common.records import draw_indices, training_batch
from ..mixing import RunningMean

STILL = 1e-6
"""A smaller change of features counts as none."""


@torch.no_grad()
def probe_features(site: Site, model: nn.Module, size: int) -> Tensor:
    """Return F: the unit-length outputs on a few fixed training samples, scaled so that norms are per sample.

    Raises `SettingError` if the task gives no outputs.
    """
    generator = torch.Generator().manual_seed(derive_seed(site.seed, site.name, "probe"))
    batches = []
    for indices in draw_indices(site, size, generator).split(site.batch_size):
        outputs = main_tensor(outputs_of(site.task, model.eval(), training_batch(site, indices))[0])
        if outputs is None:
            raise SettingError(
                "fedarks.ks", "needs the model's outputs, and the task gives only a loss; use fedarks.ks=false"
            )
        batches.append(outputs.reshape(len(outputs), -1).float())
    widest = max(batch.shape[1] for batch in batches)  # sequences are padded to a different length in each batch
    features = torch.cat([functional.pad(batch, (0, widest - batch.shape[1])) for batch in batches])
    return functional.normalize(features).cpu() / math.sqrt(len(features))


def changes(own: Tensor, latest_global: Tensor) -> dict[str, float]:
    """Return what a client reports. Norms say nothing of direction, so the cosine is logged beside them."""
    cosine = functional.cosine_similarity(own.flatten(), latest_global.flatten(), 0, eps=1e-12)
    return {"change": float(own.norm()), "global_change": float(latest_global.norm()), "cosine": float(cosine)}


def select(site: Site, updates: Iterable[Update], smoothing: float) -> Outcome:
    """Combine the updates with the weights w, which the outcome carries to the next round."""
    previous: dict[str, float] = site.carried.get("weights", {})
    # How p is scaled, and whether it is uniform, is known only once all are in. So three means are kept and blended,
    # and no update need be held.
    by_previous, by_score, evenly = (RunningMean(site.start) for _ in range(3))
    judgements: dict[str, Json] = {}
    remembered, stalled = 0.0, False
    for update in updates:
        own, latest = update.notes.get("change", 0.0), update.notes.get("global_change", 0.0)
        if own >= STILL:
            ratio = own / max(latest, STILL)
            stalled |= latest < STILL
            weight = previous.get(update.name, 1 / len(site.members))
            remembered += weight
            by_previous.add(update.name, update.weights, weight)
            by_score.add(update.name, update.weights, 0.0 if stalled else max(min(ratio, 1 / ratio), 1e-300))
            evenly.add(update.name, update.weights, 1.0)
            judgements[update.name] = {"ratio": ratio} if latest >= STILL else {}
        elif update.samples:
            judgements[update.name] = {"trust": 0.0, "reason": "it is idle: training did not change its features"}
        del update  # frees its buffer while the next one arrives
    (old, old_shares), (new, new_shares) = by_previous.result(), (evenly if stalled else by_score).result()
    if not new_shares:
        return Outcome(site.start, {}, site.carried, judgements=judgements)
    blend = RunningMean(site.start)
    blend.add("old", old, smoothing * remembered)
    blend.add("new", new, 1 - smoothing)
    weights, parts = blend.result()
    used = {
        name: parts.get("old", 0.0) * old_shares.get(name, 0.0) + parts["new"] * share
        for name, share in new_shares.items()
    }
    return Outcome(weights, used, {"weights": previous | dict.fromkeys(judgements, 0.0) | used}, judgements=judgements)
