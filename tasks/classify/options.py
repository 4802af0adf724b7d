"""The `[classify]` table of the config file."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from ...settings import Settings

MAX_CLASSES = 100_000


def _as_names(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    return [str(name) if type(name) is int else name for name in value] if isinstance(value, list) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]


class ClassifyOptions(Settings):
    classes: Names = ()
    """The class names in the order of the model's outputs, or their count. Unset, the data decides."""
    samples: int | None = Field(None, ge=10)
    """The most samples that a node keeps, in its three parts together."""
    test_samples: int | None = Field(None, ge=1)
    """The most test samples that a node keeps, in place of their share of `samples`."""
    groups_per_node: int | None = Field(None, ge=1)
    """With `by:COLUMN`, give each node only this many groups, drawn at random."""
    label_groups: int = Field(1, ge=1)
    """For experiments: the node at position i has its labels shifted by i modulo this."""
    overlap: int = Field(0, ge=0, le=10_000)
    """With how many of the following rows a row of your file shares readings, as sliding windows do."""
    scale: bool = True
    """Whether sites share rounded figures, to standardise tables and some known sets and to compare their units."""
    ignore: Names = ()
    """Columns that are not features."""
    categorical: Names = ()
    """Columns whose values are categories, even if they look like numbers or are many."""
    as_is: Names = ()
    """Columns whose values are right, and are neither repaired nor warned of. A number is an array's channel."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal mark. Unset, its numbers decide."""
    image_size: int = Field(32, ge=4, le=4096)
    """The side of the square that image files are resized to."""
    grey: bool = False
    """Whether image files are read as one channel, not three."""

    @field_validator("classes", mode="before")
    @classmethod
    def _count_as_names(cls, value: Any) -> Any:
        return [str(number) for number in range(value)] if type(value) is int and 2 <= value <= MAX_CLASSES else value

    @field_validator("classes")
    @classmethod
    def _distinct_classes(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(classes) == 1 or len(set(classes)) < len(classes):
            raise ValueError("should be two or more names that differ")
        return classes
