"""What programs and people write in a table where they have no value."""

import re

import numpy as np

from ...encoding.outliers import is_usual_code

_NULLS = ("\\N", "<NA>", "(null)", "[NULL]", "<null>")
_ERRORS = "DIV/0! VALUE! REF! NAME? NUM! NULL! N/A SPILL! CALC! ERROR!"
_TRANSLATED_ERRORS = "WERT! BEZUG! ZAHL! NV VALEUR! NOM? NOMBRE! ¡DIV/0! ¡VALOR! ¡REF! ¡NUM! ¿NOMBRE? N/D"
EMPTY_MARKS = (*_NULLS, *(f"#{error}" for error in f"{_ERRORS} {_TRANSLATED_ERRORS}".split()))
"""A database's null and a spreadsheet's errors. Unlike `NA` or `none`, they are never a category."""


def codes_among(labels: list[str]) -> dict[str, bool]:
    """Return the labels that stand far from all others, as -9999 does, and whether each can be nothing but a code."""
    numbers = {label: float(label) for label in labels if re.fullmatch(r"-?\d{1,15}", label)}
    usual = {
        label
        for label, number in numbers.items()
        if is_usual_code(np.array([number]))[0] or re.fullmatch(r"-?(77+|88+)", label)
    }
    others = sorted((number for label, number in numbers.items() if label not in usual), key=abs)
    reach, is_signed = max([1, *map(abs, others)]), min(others, default=0) < 0
    far = [label for label in usual if abs(numbers[label]) > 5 * reach or (numbers[label] < 0 and not is_signed)]
    codes = {label: not -99 < numbers[label] < 9999 for label in sorted(far) if len(usual) < len(labels)}
    if len(others) > 2 and abs(others[-1]) > 100 * abs(others[-2]):
        codes[f"{others[-1]:.0f}"] = False
    return codes
