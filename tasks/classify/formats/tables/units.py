"""Parts numbers from the units that are typed beside them, as in `65.3 kg`, `12%` and `$1,200`."""

import pyarrow.compute as pc

from .sheets import Column

_GAP = "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_CURRENCY = "[$€£¥₹]"
_SYMBOL = "%|‰|°[CF]?|℃|[kmµμ]?g|lbs?|oz|[kcmµμn]?m|ft|in|m[lL]|[mµμ]?s|min|h|yrs?|[kMGT]B|[kMG]?Hz|kWh?|mmHg|bpm"
_LETTERS = "A-Za-zÀ-\u04ffµ°%"
_BEFORE = f"(?:[A-Z]{{0,2}}{_CURRENCY}|USD|EUR|GBP|CHF){_GAP}?"
_NUMBER = rf"[-+]?[.,]?\d(?:(?:[\d.,']|{_GAP})*\d)?(?:[eE][-+]?\d+)?"
# Without a space only a known symbol is a unit, since `12B` and `4G` are names.
_AFTER = rf"(?:{_GAP}*(?:{_CURRENCY}|{_SYMBOL})|{_GAP}+[{_LETTERS}][{_LETTERS}/²³^\d.]*)"


def has_unit(text: Column) -> Column:
    return pc.match_substring_regex(text, f"^(?:[-+]?{_BEFORE}{_NUMBER}{_AFTER}?|{_NUMBER}{_AFTER})$")


def without_units(text: Column) -> Column:
    """Return each cell without its unit, or as it is if it has none."""
    bare = pc.replace_substring_regex(pc.replace_substring_regex(text, f"{_AFTER}$", ""), _BEFORE, "")
    return pc.if_else(has_unit(text), bare, text)


def units_of(text: Column) -> Column:
    """Return each cell's unit as it is written, or empty text."""
    rest = pc.replace_substring_regex(text, f"{_GAP}*{_NUMBER}{_GAP}*", "", max_replacements=1)
    return pc.if_else(has_unit(text), pc.utf8_ltrim(rest, "-+"), "")


def unit_key(unit: str) -> str:
    """Return the form in which units are compared: `Days` is `day`, but `ms` is not `m`."""
    key = unit.casefold().removesuffix(".")
    return key.removesuffix("s") if len(key) > 2 else key
