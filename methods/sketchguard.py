"""Sketchguard (Rangwala et al., 2025): BALANCE's test, on count sketches of the models.

sketch[b] = the sum of sign(i) theta[i] over the indices i that hash to bucket b. The receiver sketches the full
model, so this gives Sketchguard's decisions without its saving in traffic.
"""

from functools import lru_cache

import torch
from pydantic import Field
from torch import Tensor

from ..seeds import derive_seed
from .balance import BalanceFilter
from .base import Site
from .common.tensors.weights import Weights
from .composition.filtering import FilterMethod


@lru_cache(maxsize=1)
def _hash_tables(seed: int, size: int, buckets: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(derive_seed(seed, "sketch"))
    bucket_of = torch.randint(buckets, (size,), generator=generator)
    return bucket_of, torch.randint(2, (size,), generator=generator) * 2.0 - 1


class SketchFilter(BalanceFilter):
    name = "sketchguard"

    buckets: int = Field(1000, ge=1, le=10**8)
    """The length of a sketch."""

    def position(self, site: Site, weights: Weights) -> Tensor:
        vector = weights.vector()
        bucket_of, signs = _hash_tables(site.seed, len(vector), self.buckets)
        return torch.zeros(self.buckets).scatter_add_(0, bucket_of, vector * signs)


class Sketchguard(SketchFilter, FilterMethod):
    name = "sketchguard"
