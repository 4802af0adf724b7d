"""A model's packed form: a record for each span of its buffer, and a checksum of the model that they give back."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby

import numpy as np
import torch
import xxhash
from torch import Tensor

from ....methods.common.tensors.weights import Kind, Layout, Slot, Weights, widen
from ....protocol.wire import Malformed
from .quantisers import Fields, Int8, Quantiser

SPAN = 1 << 19
"""The most numbers that are worked on at once. It bounds the scratch memory, and keeps most of it in the cache."""
LONGEST_DENSE_VECTOR = 1 << 16
HEADER = np.dtype([("checksum", "<u8")])
ALIGNMENT = 8


@dataclass(frozen=True)
class Span:
    """Stretches of the buffer that are treated as one row of numbers."""

    stretches: tuple[slice, ...]
    dtype: torch.dtype
    is_extra: bool
    quantiser: Quantiser | None
    """Without one, the bytes cross as they are."""

    @cached_property
    def _counts(self) -> list[int]:
        return [(stretch.stop - stretch.start) // self.dtype.itemsize for stretch in self.stretches]

    @property
    def count(self) -> int:
        return sum(self._counts)

    @property
    def fields(self) -> Fields:
        return self.quantiser.fields(self.count) if self.quantiser else [("bytes", "u1", (self.count,))]

    def of(self, weights: Weights) -> Tensor:
        """Return these numbers of the weights, floating ones in at least float32. The result may be a view."""
        pieces = [weights.raw[stretch] for stretch in self.stretches]
        return widen((pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(self.dtype))

    def put(self, numbers: Tensor, weights: Weights) -> None:
        """Write these numbers of the weights."""
        for stretch, piece in zip(self.stretches, numbers.split(self._counts), strict=True):
            weights.raw[stretch].view(self.dtype).copy_(piece)


def _quantiser_of(slot: Slot, layout: Layout, asked: Quantiser) -> Quantiser | None:
    # Running statistics are few, and a variance must not go below zero. Frozen matrices may be most of a model.
    is_statistic = slot.kind == Kind.STATISTIC and (len(slot.shape) < 2 or slot.names[0] in layout.variances)
    if is_statistic or not slot.dtype.is_floating_point or slot.dtype.itemsize < (2 if asked.on_changes else 4):
        return None
    # Biases and scales are few too, and methods move them by more than training. An extra may mean one thing in an
    # update and another in an outcome. So no entry of either can be left as it is in the base.
    is_vector = len(slot.shape) < 2 and slot.shape.numel() <= LONGEST_DENSE_VECTOR
    return Int8() if asked.is_sparse and (is_vector or slot.kind == Kind.EXTRA) else asked


def _cut(stretches: list[slice], longest: int) -> Iterator[tuple[slice, ...]]:
    """Regroup the stretches into rows of at most `longest` bytes."""
    row, room = [], longest
    for stretch in stretches:
        start = stretch.start
        while start < stretch.stop:
            row.append(slice(start, min(stretch.stop, start + room)))
            start, room = row[-1].stop, room - (row[-1].stop - start)
            if not room:
                yield tuple(row)
                row, room = [], longest
    if row:
        yield tuple(row)


def _spans(layout: Layout, asked: Quantiser) -> Iterator[Span]:
    for block in layout.blocks:
        stretches, start = defaultdict(list), block.start
        for quantiser, slots in groupby(block.slots, lambda slot: _quantiser_of(slot, layout, asked)):
            stop = start + sum(slot.size for slot in slots)
            stretches[quantiser].append(slice(start, stop))
            start = stop
        for quantiser, alike in stretches.items():
            dtype = block.dtype if quantiser else torch.uint8
            for row in _cut(alike, SPAN * dtype.itemsize):
                yield Span(row, dtype, block.kind == Kind.EXTRA, quantiser)


class Codec:
    """Packs and unpacks the models of one layout. It holds no state, so any thread may use it."""

    def __init__(self, layout: Layout, quantiser: Quantiser) -> None:
        self._layout, self.on_changes = layout, quantiser.on_changes
        self.spans = list(_spans(layout, quantiser))
        # A dtype for each record, since the size of one for the whole would wrap round at 2 GiB.
        self._forms = [HEADER, *(np.dtype(span.fields, align=True) for span in self.spans)]
        sizes = (math.ceil(form.itemsize / ALIGNMENT) * ALIGNMENT for form in self._forms)
        *self._starts, self.size = accumulate(sizes, initial=0)

    def _records(self, packed: memoryview) -> list[np.void]:
        """Views of the header, and of each span's record."""
        return [np.frombuffer(packed, form, 1, start)[0] for form, start in zip(self._forms, self._starts, strict=True)]

    def pack(self, weights: Weights, base: Weights) -> tuple[Weights, memoryview] | None:
        """Return the model that receivers will get and its packed form, or None if a number is not finite."""
        packed = np.zeros(self.size, np.uint8).data
        header, *records = self._records(packed)
        for span, record in zip(self.spans, records, strict=True):
            numbers = span.of(weights)
            if span.quantiser is None:
                record["bytes"] = numbers.numpy()
                continue
            numbers = (numbers - span.of(base) if self.on_changes else numbers).float()
            if not numbers.sum().isfinite():
                return None
            span.quantiser.write(numbers.numpy(), record)
        sent, header["checksum"] = self._rebuild(records, base)
        return None if sent.fault() else (sent, packed)

    def unpack(self, packed: memoryview, base: memoryview | None) -> memoryview:
        """Return the model's buffer. Raises `Malformed` if the size, a record or the checksum is wrong."""
        if len(packed) != self.size:
            raise Malformed(f"it is {len(packed)} bytes, not {self.size}")
        header, *records = self._records(packed)
        weights, checksum = self._rebuild(records, None if base is None else Weights(self._layout, base))
        if checksum != header["checksum"]:
            raise Malformed("it does not give the model that its checksum names")
        return weights.buffer

    def _rebuild(self, records: list[np.void], base: Weights | None) -> tuple[Weights, int]:
        weights, checksum = self._layout.empty(), xxhash.xxh3_64()
        for span, record in zip(self.spans, records, strict=True):
            if span.quantiser is None:
                numbers = torch.from_numpy(record["bytes"].copy())
            else:
                with np.errstate(all="ignore"):  # a peer's scales may be anything
                    numbers = torch.from_numpy(span.quantiser.read(record, span.count))
                if self.on_changes and base:
                    numbers = span.of(base) + numbers
            span.put(numbers, weights)
            for stretch in span.stretches:
                checksum.update(weights.buffer[stretch])
        return weights, checksum.intdigest()
