"""Parts numbers from the units that are typed beside them, as in `65.3 kg`, `12%` and `$1,200`."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from .sheets import Column

_CURRENCY = "[$€£¥₹]"
_SYMBOL = "%|‰|°[CF]?|℃|[kmµμ]g|g|lbs?|oz|[kcmµμn]?m|ft|in|m[lL]|[mµμ]?s|min|h|yrs?|[kMGT]B|[kMG]?Hz|kWh?|mmHg|bpm"
_WORD = r"[\pL°%][\pL°%/²³^\d.]{0,15}"
_PATTERN = (
    rf"^(?P<sign>[-+]?)(?:(?P<before>[A-Z]{{0,2}}{_CURRENCY}|USD|EUR|GBP|CHF)\pZ?)?"
    r"(?P<number>[-+]?[.,]?\d(?:[\d.,'\pZ]*\d)?(?:[eE][-+]?\d+)?)"
    # Without a space only a known symbol is a unit, since `12B` and `4G` are names.
    rf"(?:(?P<symbol>{_CURRENCY}|{_SYMBOL})|\pZ+(?P<word>{_CURRENCY}|{_WORD}))?$"
)


@dataclass(frozen=True)
class Quantities:
    numbers: Column
    """Each cell without its unit, or as it was if it has none."""
    units: Column
    """Each cell's unit as it is written, or empty text."""


def split_units(text: Column) -> Quantities:
    parts = pc.extract_regex(text, _PATTERN)
    sign, before, number, symbol, word = (pc.struct_field(parts, place) for place in range(5))
    units = pc.fill_null(pc.binary_join_element_wise(before, symbol, word, ""), pa.scalar(""))
    return Quantities(pc.coalesce(pc.binary_join_element_wise(sign, number, ""), text), units)


def unit_key(unit: str) -> str:
    """Return the form in which units are compared: `Days` is `day`, but `ms` is not `m`."""
    key = unit.casefold().removesuffix(".")
    return key.removesuffix("s") if len(key) > 2 else key
