"""FedBN (Li et al., 2021): FedAvg, while each node keeps its own batch normalisation layers."""

from typing import Any, ClassVar

from .base import Method


class FedBn(Method):
    name = "fedbn"
    defaults: ClassVar[dict[str, Any]] = {"keep_local": "fedbn"}
