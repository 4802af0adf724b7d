"""Inputs that are one array in memory, and the `.npz` files that hold them."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ..base import Json
from .classes import number_labels
from .moments import moments_of, pooled_scaling
from .options import MAX_CLASSES
from .pool import Array, Pool, Request, listing


def shape_of_images(encoding: Json, source: str) -> list[int]:
    """A run that learned from bare arrays knows nothing of how their values stand to an image's."""
    if not encoding.get("pixels"):
        raise InputError(f"{source}: holds images, but the run was not trained on any; give data of the run's own kind")
    return list(encoding["shape"])


@dataclass(frozen=True)
class Arrays:
    source: str
    x: Array
    pixels: bool = False
    """Whether the values run to 255 and are to run to 1."""
    standardise: bool = False
    """Whether each channel, which is the axis after the rows, is to be scaled."""

    def __post_init__(self) -> None:
        if self.x.dtype.kind == "f" and not np.isfinite([self.x.min(), self.x.max()]).all():
            place = np.unravel_index(np.isfinite(self.x).argmin(), self.x.shape)
            raise InputError(
                f"{self.source}: x[{', '.join(map(str, place))}] is {self.x[place]}; "
                f"fill it in or remove row {place[0]} (counted from 0)"
            )

    @property
    def _whole(self) -> bool:
        # Bytes in two or more dimensions are pictures; other integers may be token ids.
        return self.x.dtype.kind in "iu" and not (self.x.dtype == np.uint8 and self.x.ndim > 2)

    def survey(self, rows: Array) -> Json:
        survey: Json = {"shape": list(self.x.shape[1:]), "integers": self._whole, "pixels": self.pixels}
        if self.standardise:
            survey["channels"] = [moments_of(channel) for channel in np.moveaxis(self.x[rows], 1, 0)]
        return survey

    def encode(self, rows: Array, encoding: Json) -> Tensor:
        if "columns" in encoding:
            raise InputError(f"{self.source}: holds arrays, but the run was trained on a table; give a table")
        if list(self.x.shape[1:]) != (shape_of_images(encoding, self.source) if self.pixels else encoding["shape"]):
            raise InputError(
                f"{self.source}: a sample has shape {list(self.x.shape[1:])}, but the run's have {encoding['shape']}"
            )
        if encoding.get("integers") and not self._whole:
            raise InputError(f"{self.source}: x holds {self.x.dtype}, but the run's inputs are integers")
        x: Array = self.x[rows].astype(np.int64 if encoding.get("integers") else np.float32, order="C", copy=False)
        if encoding.get("pixels") and self.x.dtype == np.uint8:
            x /= 255
        if channels := encoding.get("channels"):
            channels_last = np.moveaxis(x, 1, -1)
            channels_last -= [channel["mean"] for channel in channels]
            channels_last /= [channel["scale"] for channel in channels]
        return torch.from_numpy(x)


def agree_on_arrays(surveys: Mapping[str, Json]) -> Json:
    (first_node, first), *others = surveys.items()
    for node, survey in others:
        if survey["shape"] != first["shape"]:
            raise InputError(
                f"node {first_node}'s samples have shape {first['shape']}, but node {node}'s have {survey['shape']}; "
                "give all nodes the same shape"
            )
    encoding: Json = {"shape": first["shape"]}
    encoding |= {key: True for key in ("integers", "pixels") if all(survey.get(key) for survey in surveys.values())}
    if "channels" in first:
        by_channel = zip(*(survey["channels"] for survey in surveys.values()), strict=True)
        encoding["channels"] = [pooled_scaling(sites) for sites in by_channel]
    return encoding


def _load(path: Path, wanted: list[str]) -> list[Array]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path}: not an .npz file, or cut short; write it with numpy.savez(file, x=x, y=y)")
    try:
        with np.load(path, allow_pickle=False) as file:
            names = {name.casefold(): name for name in file.files} | {name: name for name in file.files}
            found = [names.get(name) or names.get(name.casefold()) for name in wanted]
            if None in found:
                raise InputError(
                    f"{path}: no array named {wanted[found.index(None)]!r}; it holds {listing(file.files)}"
                )
            return [np.asarray(file[name]) for name in found]
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: {error}; save plain arrays of numbers or text with numpy.savez") from None


def _one_per_row(path: Path, name: str, values: Array, rows: int) -> Array:
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{path}: {name} has shape {list(values.shape)}; give one value for each of x's {rows} rows")
    return values.reshape(rows)


def _class_numbers(path: Path, y: Array) -> Array:
    if y.dtype.kind not in "biuf":
        raise InputError(f"{path}: y holds {y.dtype}; give class numbers or names")
    values = y.astype(np.float64)
    if not (good := (values >= 0) & (values < MAX_CLASSES) & (values == values.round())).all():
        row = good.argmin()
        raise InputError(f"{path}: y[{row}] is {y[row]}; a class is a whole number from 0 to {MAX_CLASSES - 1}")
    return y.astype(np.int64)


def read_npz(path: Path, request: Request) -> Pool:
    columns = [*(["y"] if request.labelled else []), *([request.group] if request.group else [])]
    x, *others = _load(path, ["x", *columns])
    if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
        raise InputError(f"{path}: x holds {x.dtype} in shape {list(x.shape)}; give numbers, one sample to a row")
    if x.dtype.kind == "f":
        with np.errstate(over="ignore"):  # what overflows is named as infinite
            x = x.astype(np.float32, copy=False)
    found = {name: _one_per_row(path, name, values, len(x)) for name, values in zip(columns, others, strict=True)}
    groups = {request.group: found[request.group]} if request.group else {}
    inputs, y = Arrays(str(path), x), found.get("y", np.zeros(len(x), np.int64))
    if y.dtype.kind in "SU":
        return Pool(str(path), inputs, *number_labels(y), groups=groups)
    y = _class_numbers(path, y)
    return Pool(str(path), inputs, y, [str(number) for number in range(y.max() + 1)], numbered=True, groups=groups)
