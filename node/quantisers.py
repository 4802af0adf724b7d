"""Ways to write a row of float32 numbers in fewer bytes, each into a record whose size depends only on their count.

Reading uses only conversions and single IEEE multiplications, so it gives the same bits on every machine.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from ..protocol.wire import Malformed

Numbers = NDArray[np.float32]
Fields = list[tuple[str, str, tuple[int]]]

GROUP = 256
"""How many 8-bit numbers share a scale."""
PAGE = 255
"""How many places an 8-bit position tells apart. The count of those taken then fits 8 bits too."""


class Quantiser(ABC):
    on_changes: ClassVar[bool] = True
    """Whether it is given the change from a model that the receiver holds, and not the model itself."""
    is_sparse: ClassVar[bool] = False
    """Whether it leaves most numbers out."""

    @abstractmethod
    def fields(self, count: int) -> Fields: ...

    @abstractmethod
    def write(self, numbers: Numbers, record: np.void) -> None: ...

    @abstractmethod
    def read(self, record: np.void, count: int) -> Numbers:
        """A new array. The record may come from a peer: raises `Malformed` if `write` cannot have made it."""


class Bf16(Quantiser):
    on_changes = False

    def fields(self, count: int) -> Fields:
        return [("halves", "<i2", (count,))]

    def write(self, numbers: Numbers, record: np.void) -> None:
        record["halves"] = torch.from_numpy(numbers).bfloat16().view(torch.int16).numpy()

    def read(self, record: np.void, count: int) -> Numbers:
        return np.left_shift(record["halves"], 16, dtype=np.int32).view(np.float32)  # type: ignore[no-any-return]


def _in_groups(numbers: NDArray[np.generic]) -> Numbers:
    """A copy, filled up with zeros."""
    groups = np.empty(math.ceil(len(numbers) / GROUP) * GROUP, np.float32)
    groups[: len(numbers)], groups[len(numbers) :] = numbers, 0
    return groups.reshape(-1, GROUP)


@dataclass(frozen=True)
class Int8(Quantiser):
    """Each number as the nearest of 255 levels, which span the largest size in its group."""

    def fields(self, count: int) -> Fields:
        return [("scales", "<f4", (math.ceil(count / GROUP),)), ("levels", "i1", (count,))]

    def write(self, numbers: Numbers, record: np.void) -> None:
        groups = _in_groups(numbers)
        record["scales"] = scales = np.maximum(np.abs(groups).max(1) / 127, np.finfo(np.float32).tiny)
        groups /= scales[:, None]
        record["levels"] = np.rint(groups, out=groups).reshape(-1)[: len(numbers)]

    def read(self, record: np.void, count: int) -> Numbers:
        groups = _in_groups(record["levels"])
        groups *= record["scales"][:, None]
        return groups.reshape(-1)[:count]


@dataclass(frozen=True)
class TopK(Int8):
    """The largest numbers in 8 bits, each with its place in its page, and how many each page has."""

    is_sparse = True

    fraction: float

    def _kept(self, count: int) -> int:
        return math.ceil(self.fraction * count)

    def fields(self, count: int) -> Fields:
        kept = self._kept(count)
        return [*super().fields(kept), ("places", "u1", (kept,)), ("taken", "u1", (math.ceil(count / PAGE),))]

    def write(self, numbers: Numbers, record: np.void) -> None:
        sizes, kept = np.abs(numbers), self._kept(len(numbers))
        least = np.partition(sizes, -kept)[-kept]
        chosen = sizes > least
        chosen[np.flatnonzero(sizes == least)[: kept - np.count_nonzero(chosen)]] = True
        positions = np.flatnonzero(chosen)
        pages, record["places"] = np.divmod(positions, PAGE)
        record["taken"] = np.bincount(pages, minlength=len(record["taken"]))
        super().write(numbers[positions], record)

    def read(self, record: np.void, count: int) -> Numbers:
        kept = self._kept(count)
        if record["taken"].sum() != kept:
            raise Malformed(f"it has places for {record['taken'].sum()} numbers, not {kept}")
        positions = np.repeat(np.arange(0, count, PAGE), record["taken"]) + record["places"]
        if positions.max() >= count:
            raise Malformed("a place in it lies outside the model")
        numbers = np.zeros(count, np.float32)
        numbers[positions] = super().read(record, kept)
        return numbers


def quantiser_for(setting: str) -> Quantiser:
    """The config has checked the setting."""
    name, _, fraction = setting.partition(":")
    return TopK(float(fraction)) if name == "topk" else {"bf16": Bf16, "int8": Int8}[name]()
