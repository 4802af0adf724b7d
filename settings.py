"""The base of every group of settings, and the wording of their errors."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from .errors import InputError


class SettingError(InputError):
    """A bad setting. `key` is its dotted name, so that the caller can add where it was written."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key


@dataclass(frozen=True)
class Overridable:
    """A file's value that the command line may have set again in another spelling. Only its class can tell."""

    value: Any


def plain_key(written: str) -> str:
    """The form in which names of settings are compared, so that `Batch-Size` is `batch_size`."""
    return written.strip().lower().replace("-", "_")


def unknown_key(key: str, known: list[str]) -> SettingError:
    spellings = {plain_key(name): name for name in known}
    if close := difflib.get_close_matches(plain_key(key.rpartition(".")[2]), spellings, n=1):
        return SettingError(key, f"unknown setting; did you mean {spellings[close[0]]}?")
    return SettingError(key, f"unknown setting; use one of {', '.join(known)}" if known else "takes no settings")


def _unwrapped(value: Any) -> Any:
    if isinstance(value, Overridable):
        return value.value
    return {key: _unwrapped(item) for key, item in value.items()} if isinstance(value, dict) else value


class Settings(BaseModel):
    """Frozen, validated settings. A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_flags_as_numbers(cls, value: object, info: ValidationInfo) -> object:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and annotation in (int, float, int | None, float | None):
            raise ValueError("Input should be a number")
        return value

    @classmethod
    def respell(cls, values: Mapping[str, Any], section: str = "") -> dict[str, Any]:
        """Return the values under the names of their fields. The keys of a field that is a dict stay as written."""
        fields = {field.alias or name: field.annotation for name, field in cls.model_fields.items()}
        respelt: dict[str, Any] = {}
        for written, value in sorted(values.items(), key=lambda item: isinstance(item[1], Overridable)):
            alike = [name for name in fields if plain_key(name) == plain_key(written)]
            name = alike[0] if len(alike) == 1 else written
            key, kind = f"{section}.{name}".lstrip("."), fields.get(name)
            if isinstance(value, Overridable):
                value = value.value
                if name in respelt:
                    continue
            if name in respelt:
                raise SettingError(key, "is set twice, in different spellings; keep one")
            is_nested = isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, Settings)
            respelt[name] = kind.respell(value, key) if is_nested else _unwrapped(value)  # type: ignore[union-attr]
        return respelt

    @classmethod
    def parse(cls, values: Mapping[str, Any], section: str = "") -> Self:
        """Validate what a user wrote under `[section]`."""
        try:
            return cls.model_validate(cls.respell(values, section))
        except ValidationError as error:
            first = error.errors()[0]
            path = [str(part) for part in first["loc"]]
            key = ".".join(filter(None, [section, *path]))
            if first["type"] == "extra_forbidden":
                owner: Any = cls
                for part in path[:-1]:
                    owner = owner.model_fields[part].annotation
                raise unknown_key(key, list(getattr(owner, "model_fields", ()))) from None
            problem = first["msg"].removeprefix("Value error, ").replace("Input should", "should")
            if path and not (first["type"] == "value_error" and isinstance(first["input"], dict)):
                problem += f", not {first['input']!r}"
            raise SettingError(key or "settings", problem) from None
