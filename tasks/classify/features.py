"""A table's feature columns: what a site tells of them, what the sites agree on, and the model's inputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ..base import Json
from .moments import FEWEST_VALUES, moments_of, pooled_scaling
from .pool import Array, Request, listing, natural_order

NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".", "\N{EN DASH}", "\N{EM DASH}")
"""What stands for an empty cell among numbers, in lower case."""
MOST_CATEGORIES = 100
MOST_DECLARED_CATEGORIES = 1000
LONGEST_CATEGORY = 64
ID_NAME = re.compile(r"(.*[ _.-])?(id|no\.?)|index|row[ _]?(number)?|#")
BLOCK_CELLS = 2**22


@dataclass(frozen=True)
class Texts:
    """A column of text: each row's place in `values`, which are in lower case."""

    places: Array
    values: list[str]


@dataclass(frozen=True)
class Features:
    source: str
    columns: dict[str, Array | Texts]
    request: Request

    def survey(self, rows: Array) -> Json:
        columns = [
            {"name": name}
            | (
                self._of_texts(name, column, rows)
                if isinstance(column, Texts)
                else self._of_numbers(name, column, rows)
            )
            for name, column in self.columns.items()
        ]
        return {"columns": columns}

    def _of_numbers(self, name: str, column: Array, rows: Array) -> Json:
        values = column[rows]
        if np.isnan(values).all():
            return {"type": "empty"}
        # `PassengerId` is told from `paid` by counting upwards. In a file sorted by class it would give the class away.
        named_as_id = ID_NAME.fullmatch(name) or (name.endswith("id") and (np.diff(column) > 0).all())
        if named_as_id and (values == values.round()).all() and len(np.unique(values)) == len(values):
            return {"type": "identifier"}
        return {"type": "number"} | (moments_of(values) if self.request.options.scale else {})

    def _of_texts(self, name: str, column: Texts, rows: Array) -> Json:
        counts = np.bincount(column.places[rows], minlength=len(column.values))
        seen = {column.values[place]: counts[place] for place in np.flatnonzero(counts) if column.values[place]}
        if all(value in NO_VALUE for value in seen):
            return {"type": "empty"}
        common = [value for value, count in seen.items() if count >= FEWEST_VALUES]
        if name in self.request.categorical:
            if len(common) > MOST_DECLARED_CATEGORIES:
                raise InputError(
                    f"{self.source}, column {name!r}: has {len(common)} categories, and the limit is "
                    f"{MOST_DECLARED_CATEGORIES}; merge some, or take it out of classify.categorical"
                )
        elif (
            len(seen) > min(MOST_CATEGORIES, sum(seen.values()) / 2)
            or max(map(len, seen), default=0) > LONGEST_CATEGORY
        ):
            return {"type": "identifier"}
        return {"type": "category", "values": natural_order(common)}

    def encode(self, rows: Array, encoding: Json) -> Tensor:
        by_input = [agreed for agreed in encoding["columns"] for _ in agreed.get("values", [0])]
        means, scales = (np.array([agreed.get(*key) for agreed in by_input]) for key in (("mean", 0.0), ("scale", 1.0)))
        inputs, step = np.empty((len(rows), len(by_input)), np.float32), max(1, BLOCK_CELLS // len(by_input))
        # Filling a block column by column, then turning it, is many times faster than striding through the whole.
        for first in range(0, len(rows), step):
            lines = [line for agreed in encoding["columns"] for line in self._lines(agreed, rows[first : first + step])]
            block = np.array(lines, np.float64).T
            block -= means
            block /= scales
            block[np.isnan(block)] = 0
            inputs[first : first + step] = block
        return torch.from_numpy(inputs)

    def _lines(self, agreed: Json, rows: Array) -> list[Array]:
        """A column's inputs before scaling. If its type is not the agreed one, it has no training value here."""
        column = self.columns[agreed["name"]]
        if isinstance(column, Texts) != ("values" in agreed):
            return [np.full(len(rows), np.nan)] * len(agreed.get("values", [0]))
        if not isinstance(column, Texts):
            return [column[rows]]
        places, found = {value: place for place, value in enumerate(column.values)}, column.places[rows]
        return [found == places.get(value, -1) for value in agreed["values"]]


def _agree_on_column(name: str, sites: Mapping[str, Json], notices: list[str]) -> Json | None:
    types = {site["type"]: node for node, site in sites.items()}
    if "identifier" in types:
        notices.append(
            f"column {listing([name])} is left out, as it looks like ids, dates or free text; "
            "to use it, add it to classify.categorical"
        )
        return None
    if "number" in types and "category" in types:
        raise InputError(
            f"column {listing([name])} holds numbers at node {types['number']} and text at node {types['category']}; "
            "correct one, or add it to classify.categorical or classify.ignore"
        )
    if "number" in types:
        moments = [site for site in sites.values() if "mean" in site]
        return {"name": name} | (pooled_scaling(moments) if moments else {})
    if values := natural_order({value for site in sites.values() for value in site.get("values", ())}):
        return {"name": name, "values": values}
    notices.append(f"column {listing([name])} is left out, as the training rows hold too few values of it")
    return None


def agree_on_table(surveys: Mapping[str, Json], in_file_order: bool, notices: list[str]) -> Json:
    sites = {node: {column["name"]: column for column in survey["columns"]} for node, survey in surveys.items()}
    holders = {name: node for node, columns in sites.items() for name in columns}
    for node, columns in sites.items():
        if missing := [name for name in holders if name not in columns]:
            raise InputError(
                f"node {node}'s table lacks {listing(missing)}, which node {holders[missing[0]]}'s has; "
                "give all sites the same columns, or add the extra ones to classify.ignore"
            )
    agreed = [
        _agree_on_column(name, {node: columns[name] for node, columns in sites.items()}, notices)
        for name in (holders if in_file_order else natural_order(holders))
    ]
    kept = [column for column in agreed if column]
    if not kept:
        raise InputError(
            f"no column is left to learn from (of {listing(list(holders)) or 'none besides the label'}); "
            "give columns of numbers, or of categories that repeat"
        )
    return {"shape": [sum(len(column.get("values", [0])) for column in kept)], "columns": kept}
