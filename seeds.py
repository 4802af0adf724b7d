"""Every random stream derives from the run's seed and a label, so none depends on what ran before it."""

import hashlib
import json


def derive_seed(seed: int, *labels: str | int) -> int:
    """A 63-bit seed for one use, such as `(node, round, purpose)`."""
    digest = hashlib.blake2b(json.dumps([seed, *labels]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
