"""The base of every group of settings, and the wording of their errors."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from .errors import InputError


class SettingError(InputError):
    """A bad setting. `key` is its dotted name, so that the caller can add where it was written."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key


def unknown_key(key: str, known: list[str]) -> SettingError:
    close = difflib.get_close_matches(key.rpartition(".")[2].lower(), known, n=1)
    if close:
        return SettingError(key, f"unknown setting; did you mean {close[0]}?")
    return SettingError(key, f"unknown setting; use one of {', '.join(known)}" if known else "takes no settings")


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
    def parse(cls, values: Mapping[str, Any], section: str = "") -> Self:
        """Validate what a user wrote under `[section]`."""
        try:
            return cls.model_validate(values)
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
            raise SettingError(key or "settings", f"{problem}, not {first['input']!r}" if path else problem) from None
