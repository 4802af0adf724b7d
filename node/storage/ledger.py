"""Counts that no crash sets back, such as the steps that spent a privacy budget."""

from collections import Counter
from pathlib import Path

from ..files import read_json, write_json

FORMAT = 1


def add_to_ledger(path: Path, key: str, amount: int) -> dict[str, int]:
    """Returns all the counts, once they are on disk."""
    counts = Counter[str](read_json(path, FORMAT, "counts") if path.exists() else {})
    counts[key] += amount
    write_json(path, FORMAT, counts=counts)
    return dict(counts)
