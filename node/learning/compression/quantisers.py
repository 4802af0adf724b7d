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

from ....protocol.wire import Malformed

Numbers = NDArray[np.float32]
Integers = NDArray[np.integer]
Fields = list[tuple[str, str, tuple[int, ...]]]

GROUP = 256
"""How many rounded numbers share a scale."""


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
        """Return the numbers in a new array. Raises `Malformed` if a peer's record does not hold `count` of them."""


class Bf16(Quantiser):
    on_changes = False

    def fields(self, count: int) -> Fields:
        return [("halves", "<i2", (count,))]

    def write(self, numbers: Numbers, record: np.void) -> None:
        record["halves"] = torch.from_numpy(numbers).bfloat16().view(torch.int16).numpy()

    def read(self, record: np.void, count: int) -> Numbers:
        return np.left_shift(record["halves"], 16, dtype=np.int32).view(np.float32)  # type: ignore[no-any-return]


def _in_groups(numbers: NDArray[np.generic]) -> Numbers:
    """Return a copy with a row for each group, padded with zeros."""
    groups = np.empty(math.ceil(len(numbers) / GROUP) * GROUP, np.float32)
    groups[: len(numbers)], groups[len(numbers) :] = numbers, 0
    return groups.reshape(-1, GROUP)


def _scales_field(count: int) -> Fields:
    return [("scales", "<f4", (math.ceil(count / GROUP),))]


def _to_levels(numbers: Numbers, highest: int, record: np.void) -> Numbers:
    """Round each number to a level from -highest to highest, scaled by the largest magnitude in its group."""
    groups = _in_groups(numbers)
    record["scales"] = scales = np.maximum(np.abs(groups).max(1) / highest, np.finfo(np.float32).tiny)
    groups /= scales[:, None]
    return np.rint(groups, out=groups).reshape(-1)[: len(numbers)]


def _from_levels(levels: Integers, record: np.void) -> Numbers:
    groups = _in_groups(levels)
    groups *= record["scales"][:, None]
    return groups.reshape(-1)[: len(levels)]


@dataclass(frozen=True)
class Int8(Quantiser):
    def fields(self, count: int) -> Fields:
        return [*_scales_field(count), ("levels", "i1", (count,))]

    def write(self, numbers: Numbers, record: np.void) -> None:
        record["levels"] = _to_levels(numbers, 127, record)

    def read(self, record: np.void, count: int) -> Numbers:
        return _from_levels(record["levels"], record)


def _write_bits(integers: Integers, planes: Integers) -> None:
    """Write the integers' lowest bits, one bit to each plane."""
    for bit, plane in enumerate(planes):
        plane[:] = np.packbits(integers & (1 << bit) != 0)


def _append_bits(integers: Integers, planes: Integers) -> Integers:
    """Undoes `_write_bits`, given the higher bits, which are overwritten."""
    for plane in planes[::-1]:
        integers += integers
        integers += np.unpackbits(plane, count=len(integers)).view(np.int8)
    return integers


@dataclass(frozen=True)
class TopK(Quantiser):
    """The largest numbers in 4 bits, and their places in Elias-Fano code, which takes 2 + log2(1 / fraction) bits each.

    For the same bytes, more numbers do better than finer ones: rounding errors also enter the residual.
    """

    is_sparse = True
    LEVEL_BITS: ClassVar[int] = 4
    HIGHEST: ClassVar[int] = 7

    fraction: float

    def _kept(self, count: int) -> int:
        return math.ceil(self.fraction * count)

    def fields(self, count: int) -> Fields:
        kept = self._kept(count)
        low_bits, plane = (count // kept).bit_length() - 1, math.ceil(kept / 8)
        return [
            *_scales_field(kept),
            ("levels", "u1", (self.LEVEL_BITS, plane)),
            ("low", "u1", (low_bits, plane)),
            ("high", "u1", (math.ceil((kept + (count >> low_bits)) / 8),)),
        ]

    def write(self, numbers: Numbers, record: np.void) -> None:
        sizes, kept = np.abs(numbers), self._kept(len(numbers))
        least = np.partition(sizes, -kept)[-kept]
        chosen = sizes > least
        chosen[np.flatnonzero(sizes == least)[: kept - np.count_nonzero(chosen)]] = True
        places = np.flatnonzero(chosen)
        _write_bits(_to_levels(numbers[places], self.HIGHEST, record).astype(np.int8) + self.HIGHEST, record["levels"])
        _write_bits(places, record["low"])
        marks = np.zeros(8 * len(record["high"]), bool)
        marks[(places >> len(record["low"])) + np.arange(kept)] = True  # so each step up of the high bits is a 0
        record["high"] = np.packbits(marks)

    def read(self, record: np.void, count: int) -> Numbers:
        kept, marks = self._kept(count), np.flatnonzero(np.unpackbits(record["high"]).view(bool))
        if len(marks) != kept:
            raise Malformed(f"it has places for {len(marks)} numbers, not {kept}")
        places = _append_bits(marks - np.arange(kept), record["low"])
        if places.max() >= count:
            raise Malformed("a place in it lies outside the model")
        levels = _append_bits(np.zeros(kept, np.int8), record["levels"]) - self.HIGHEST
        numbers = np.zeros(count, np.float32)
        numbers[places] = _from_levels(levels, record)
        return numbers


def quantiser_for(setting: str) -> Quantiser:
    """Return the quantiser for a value of `--compress`, which the config has checked."""
    name, _, fraction = setting.partition(":")
    return TopK(float(fraction)) if name == "topk" else {"bf16": Bf16, "int8": Int8}[name]()
