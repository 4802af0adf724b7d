"""Finds a part by its built-in name or in a user's file. A part is built in if a module of `methods/` defines it."""

import importlib
import pkgutil
import sys
from collections.abc import Iterator
from functools import cache

from ...settings import SettingError
from ...tasks.common.plugins import is_user_code, load_object
from ..base import Aggregator, Filter, Method, MethodPart, OuterOptimiser, Trainer

KINDS: dict[str, type[MethodPart]] = {
    "trainer": Trainer,
    "filter": Filter,
    "aggregator": Aggregator,
    "outer": OuterOptimiser,
}
"""By the option that chooses one."""
NONE = "none"
"""As a filter or an outer optimiser, it takes away the method's own."""


def _descendants(kind: type[MethodPart]) -> Iterator[type[MethodPart]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _descendants(child)


@cache
def built_in_parts(option: str) -> dict[str, type[MethodPart]]:
    """Return the parts that this option can choose, by name."""
    package = Method.__module__.rpartition(".")[0]
    for module in pkgutil.iter_modules(sys.modules[package].__path__):
        importlib.import_module(f"{package}.{module.name}")
    ours = (kind for kind in _descendants(KINDS[option]) if kind.__module__.startswith(f"{package}."))
    return dict(
        sorted({kind.name: kind for kind in ours if "name" in vars(kind) and not issubclass(kind, Method)}.items())
    )


def find_part(option: str, spec: str) -> type[MethodPart] | None:
    """Return the class that `--option spec` names, or None for `none`. Raises `SettingError` if it is unknown."""
    base = KINDS[option]
    if is_user_code(spec):
        found = load_object(spec)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise SettingError(option, f"{spec} should be a subclass of {base.__name__}, from {base.__module__}")
        return found
    choices: dict[str, type[MethodPart] | None] = {NONE: None} if base in (Filter, OuterOptimiser) else {}
    choices |= built_in_parts(option)
    if (name := spec.strip().lower().replace("_", "-")) not in choices:
        raise SettingError(option, f"unknown {option} {spec!r:.60}; use one of {', '.join(choices)}, or file.py:Class")
    return choices[name]
