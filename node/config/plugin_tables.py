"""The tables of the config file that hold a method's or a task's own settings."""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import tomli_w

from ...errors import InputError
from ...methods.base import Method
from ...settings import Settings, unknown_key
from ...tasks.base import Task
from ...tasks.plugins import built_in_classes, section_of
from .schema import OPTIONS, SECTIONS, Config

RESERVED = frozenset({*Config.model_fields, "format"})


def settings_for(config: Config, plugin: type, kind: type[Settings]) -> Any:
    """Parse the table of a method or task. One without settings has no table, whatever it is called."""
    section = section_of(plugin)
    if kind.model_fields and section in RESERVED:
        raise _name_taken(plugin, "one of Covey's own")
    return kind.parse(config.tables.get(section, {}), section)


def _name_taken(plugin: type, owner: str) -> InputError:
    section = section_of(plugin)
    return InputError(
        f"the settings of {plugin.__name__} would stand under {section!r}, which is {owner}; "
        f'give the class a name of its own, as in name = "my-{section}"'
    )


def _complete(kind: type[Settings], given: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Every setting that reads back from TOML as it is. The rest stay as given, or are left to their defaults."""
    settings, table = kind.parse(given, section), kind.respell(given, section)
    for name, field in kind.model_fields.items():
        with suppress(InputError, TypeError, ValueError):
            entry = settings.model_dump(mode="json", include={name}, exclude_none=True, by_alias=True, warnings=False)
            if entry and (field.alias or name) in entry:
                fuller = table | tomllib.loads(tomli_w.dumps(entry))
                if kind.parse(fuller).model_dump(warnings=False) == settings.model_dump(warnings=False):
                    table = fuller
    order = [field.alias or name for name, field in kind.model_fields.items()]
    return {key: table[key] for key in order if key in table} | table


def settle_tables(config: Config, method: type[Method], task: type[Task]) -> dict[str, dict[str, Any]]:
    """Check every table, and fill in those of this method and task. A file may also hold those of built-in others."""
    plugins: dict[type, type[Settings]] = {method: method, task: task.Options}
    in_use = {section_of(plugin): kind for plugin, kind in plugins.items() if kind.model_fields}
    if section_of(method) == section_of(task) and method.model_fields and task.Options.model_fields:
        raise _name_taken(method, f"the name of the task {task.__name__}")
    for plugin, kind in plugins.items():
        if kind.model_fields or section_of(plugin) not in in_use:
            settings_for(config, plugin, kind)
    tables = {section: _complete(kind, config.tables.get(section, {}), section) for section, kind in in_use.items()}
    for section in sorted(config.tables.keys() - set(map(section_of, plugins))):
        known = built_in_classes(Method) | {name: other.Options for name, other in built_in_classes(Task).items()}
        if section not in known:
            raise unknown_key(section, sorted({*known, *in_use, *SECTIONS, *OPTIONS}))
        known[section].parse(config.tables[section], section)
        tables[section] = known[section].respell(config.tables[section], section)
    return tables
