"""A learner's state between two steps of a round, which is what a checkpoint stores of it."""

from dataclasses import dataclass, field
from typing import Any

from ...methods.common.tensors.weights import Weights


@dataclass(frozen=True)
class Snapshot:
    """All that a learner holds between two steps of a round. Later training leaves it unchanged."""

    start: Weights
    weights: Weights
    private: dict[str, Any]
    residuals: dict[str, Weights] = field(default_factory=dict)
