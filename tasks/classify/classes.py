"""Class names, and the numbers that all sites give them."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from ...errors import InputError
from .pool import Array, Pool, key_of, listing, natural_order


def number_labels(values: Array) -> tuple[Array, list[str]]:
    """Each value's place among the distinct values, and those as text in natural order."""
    distinct, places = np.unique(values, return_inverse=True)
    texts = [value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value) for value in distinct]
    texts = [unicodedata.normalize("NFC", text) for text in texts]  # macOS spells accents in two pieces
    names = natural_order(set(texts))
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([numbers[text] for text in texts], np.int64)[places], names


def _loosely(name: str) -> str:
    return key_of(name).removesuffix(".")


def agree_on_classes(sites: Sequence[list[str]], source: str) -> list[str]:
    alike = all(classes == sites[0] for classes in sites)
    classes = sites[0] if alike else natural_order({name for classes in sites for name in classes})
    if len(classes) < 2:
        raise InputError(f"{source}: the only class is {listing(classes)}; if there are more, set classify.classes")
    spellings: dict[str, str] = {}
    for name in classes:
        # Single letters are exempt, since `a` and `A` are distinct classes of handwriting.
        if len(name) > 1 and spellings.setdefault(_loosely(name), name) != name:
            raise InputError(
                f"{source}: the classes {listing([spellings[_loosely(name)], name])} differ only in case, spacing "
                "or a full stop; spell them alike, or set classify.classes to list one of them or both"
            )
    return classes


def targets_of(pool: Pool, rows: Array, classes: list[str]) -> Array:
    """The rows' labels as places in the run's classes."""
    numbers = {_loosely(name): number for number, name in enumerate(classes)}
    numbers |= {name: number for number, name in enumerate(classes)}
    if pool.numbered:
        numbers = {str(number): number for number in range(len(classes))}
    places = np.array([numbers.get(name, numbers.get(_loosely(name), -1)) for name in pool.classes], np.int64)
    targets: Array = places[pool.labels[rows]]
    if (targets < 0).any():
        unknown = pool.classes[pool.labels[rows[targets.argmin()]]]
        if pool.numbered:
            raise InputError(
                f"{pool.source}: y holds {unknown}, but the run's classes are numbered from 0 to {len(classes) - 1}; "
                "correct it, or train with more in classify.classes"
            )
        raise InputError(
            f"{pool.source}: the class {listing([unknown])} is not among the run's {len(classes)}: {listing(classes)}; "
            "correct it, or train with it in classify.classes"
        )
    return targets
