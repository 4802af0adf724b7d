"""FedPer (Arivazhagan et al., 2019): FedAvg of the base layers, while each node keeps its own last layer."""

from typing import Any, ClassVar

from .base import Method


class FedPer(Method):
    name = "fedper"
    defaults: ClassVar[dict[str, Any]] = {"keep_local": "fedper"}
