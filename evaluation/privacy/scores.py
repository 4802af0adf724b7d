"""The audit's attacks and its measures of fairness, on plain arrays.

Attacks work on margins: the log-odds that a model gives a record's true class. The highest margin is the lowest
cross-entropy, but margins still tell records apart where losses have all rounded to zero.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def _variation(values: Array) -> float:
    return float(values.std() / values.mean()) if values.any() else 0.0


def _mean_difference(values: Array) -> float:
    return float(np.abs(values[:, None] - values).mean())


def fairness(accuracies: Array) -> dict[str, float]:
    """How evenly an attack's success is spread over the nodes."""
    variation, difference = _variation(accuracies), _mean_difference(accuracies)
    return {
        "cov": variation,
        "fi": 1 / (1 + variation**2),
        "eod": float(np.ptp(accuracies)),
        "mad": difference,
        "sen_welfare": float(1 - accuracies.mean() - difference / 2),
    }


def loss_fairness(losses: Array) -> dict[str, float]:
    """`losses[k, j]` is the mean loss of node j's model on node k's records."""
    variation = float(np.mean([_variation(row) for row in losses]))
    difference = float(np.mean([_mean_difference(row) for row in losses]))
    return {"cov_loss": variation, "fi_loss": 1 / (1 + variation**2), "mad_loss": difference}


def attribute(margins: Array) -> Array:
    """Source inference, from margins by model and record: each record goes to its best model, or is shared on a tie."""
    best = margins == margins.max(0)
    shares: Array = best / best.sum(0)
    return shares


def eod_by_chance(attributed: Array) -> float:
    """The EOD if each node were paired with another node's model. `attributed[k, j]` is k's share that went to j."""
    nodes = np.arange(len(attributed))
    return float(np.mean([np.ptp(attributed[nodes, np.roll(nodes, shift)]) for shift in nodes[1:]]))


def upper_half(scores: Array) -> Array:
    """1 for the scores in the upper half and 0 for the rest. Those tied at the border share what room is left."""
    above, level = (scores > scores[:, None]).sum(1), (scores == scores[:, None]).sum(1)
    shares: Array = ((len(scores) / 2 - above) / level).clip(0, 1)
    return shares


def area_under_curve(members: Array, outsiders: Array) -> float:
    return float((np.sign(members[:, None] - outsiders).mean() + 1) / 2)


def membership_scores(candidates: Sequence[Array]) -> list[Array]:
    """Membership inference. For each node: rows of features, its members first and then as many outsiders.

    A node's rows are scored by a linear discriminant that was fitted on the other nodes alone.
    """
    centred = [rows - rows.mean(0) for rows in candidates]
    scaled = [rows / max(float(rows.std()), 1e-12) for rows in centred]
    moments = np.array([rows.T @ rows / len(rows) for rows in scaled])
    gaps = np.array([rows[: len(rows) // 2].mean(0) for rows in scaled])
    ridge = 1e-6 * np.eye(gaps.shape[1])
    return [
        rows @ np.linalg.solve(moments.sum(0) - moment + ridge, gaps.sum(0) - gap)
        for rows, moment, gap in zip(scaled, moments, gaps, strict=True)
    ]
