"""The combining side of FinP: relative ranks, and the two rules that turn a round's updates into weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

TIE = 1e-12
PCA_STEPS = 200


def relative_ranks(statistics: Mapping[str, Sequence[float]], one_sided: bool) -> dict[str, float]:
    """Return each node's rank rho.

    For each statistic, a node's summed distance from the others is divided by the largest such sum. The rank is the
    mean of those. One-sided, only the distance to nodes with lower values counts.
    """
    names = sorted(statistics)
    if not names:
        return {}
    values = torch.tensor([statistics[name] for name in names], dtype=torch.float64)
    values /= values.abs().amax(0).clamp(min=TIE)  # a peer's huge number must not overflow the sums
    gaps = values[:, None] - values[None]
    distances = (gaps.clamp(min=0) if one_sided else gaps.abs()).sum(1)
    largest = distances.amax(0)
    return dict(zip(names, torch.where(largest > TIE, distances / largest, 0).mean(1).tolist(), strict=True))


def adaptive_weights(ranks: Mapping[str, float], discount: float) -> dict[str, float]:
    """Return weights in proportion to 1 - discount rho_k, or equal ones if that leaves nothing."""
    kept = {name: 1 - discount * rank for name, rank in ranks.items()}
    total = sum(kept.values())
    return {name: weight / total if total > TIE else 1 / len(kept) for name, weight in kept.items()}


def _onto_simplex(point: Tensor) -> Tensor:
    excess = (point.sort(descending=True).values.cumsum(0) - 1) / torch.arange(1, len(point) + 1)
    return (point - excess.max()).clamp(min=0)


def equidistant_weights(models: Sequence[Tensor]) -> list[float]:
    """Return the PCA rule's weights, whose mixture lies as nearly as possible equally far from all the models.

    PCA with all its components keeps distances, so the Gram matrix G of the centred models is enough:
    d_k^2 = x'Gx - 2 (Gx)_k + G_kk. Projected gradient descent minimises sum_k (d_k - mean d)^2.
    """
    centred = torch.stack(list(models)).double()
    centred -= centred.mean(0)
    gram = centred @ centred.T
    weights = torch.full((len(models),), 1 / len(models), dtype=torch.float64)
    if not gram.trace() > 0:
        return weights.tolist()
    gram /= gram.trace()

    def unevenness(weights: Tensor) -> tuple[float, Tensor]:
        pull = gram @ weights
        distances = (weights @ pull - 2 * pull + gram.diagonal()).clamp(min=TIE).sqrt()
        excess = distances - distances.mean()
        return float(excess @ excess), 2 * (excess / distances) @ (pull - gram)

    (value, gradient), rate = unevenness(weights), 1.0
    for _ in range(PCA_STEPS):
        trial = _onto_simplex(weights - rate * gradient)
        if (reached := unevenness(trial))[0] < value:
            weights, (value, gradient), rate = trial, reached, rate * 1.5
        else:
            rate /= 2
    return weights.tolist()
