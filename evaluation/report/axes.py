"""Scales, ticks and the spelling of numbers, for the report's drawings."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

LARGEST = 1e150
"""Beyond this a number is not drawn, as differences of such numbers overflow."""
LOGARITHMIC_FROM = 200
TICKS = 5


def drawable(value: Any) -> float | None:
    return None if value is None or not abs(number := float(value)) < LARGEST else number


def shown(value: Any) -> str:
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, str | Integral):
        return str(value)
    number = float(value)
    return f"{number:.4f}" if 0.01 <= abs(number) < 10 else f"{number:.{6 if 1e4 <= abs(number) < 1e6 else 4}g}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _step(extent: float) -> float:
    """The least round step that crosses the extent in about `TICKS` strides."""
    power = 10.0 ** math.floor(math.log10(extent / TICKS))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * (TICKS + 1) >= extent)


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        return ((math.log10(value) if self.logarithmic else value) - self.low) / (self.high - self.low)

    @classmethod
    def covering(cls, values: Iterable[float]) -> "Axis":
        """It ends on round numbers. Positive values that span decades get a logarithmic one."""
        low, *_, high = sorted([*values] * 2) or [0.0, 1.0]
        if low > 0 and high > LOGARITHMIC_FROM * low:
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            powers = range(first, last + 1, math.ceil((last - first) / TICKS))
            return cls(first, last, {10.0**power: f"{10.0**power:g}" for power in powers}, logarithmic=True)
        if high - low <= 1e-5 * abs(high) + 1 / LARGEST:
            margin = abs(high) / 10 if abs(high) > 1 / LARGEST else 1
            low, high = low and low - margin, high + margin
        step = _step(high - low)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls(first * step, last * step, {n * step: f"{n * step:.7g}" for n in range(first, last + 1)})

    @classmethod
    def of_rounds(cls, first: int, last: int) -> "Axis":
        """Each round is one unit wide, with its number in the middle."""
        step = max(1, round(_step((last - first + 1) / 1.5)))
        marked = range(first + -first % step, last + 1, step)
        return cls(first - 0.5, last + 0.5, {round: str(round) for round in marked})
