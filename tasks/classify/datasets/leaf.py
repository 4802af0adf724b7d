"""LEAF's `--iid` deals images out to made-up writers, named 0, 1, 2 and so on, and leaves the real writers' files."""

import numpy as np

from ..pool import Array


def without_repeats(arrays: dict[str, Array]) -> dict[str, Array]:
    """Keep a made-up writer's image only if no real writer has it, and then only once."""
    images, is_made_up = arrays["x"], np.char.isdecimal(arrays["writer"])
    if not is_made_up.any():
        return arrays
    rows = {images[row].tobytes(): row for row in np.flatnonzero(is_made_up)[::-1]}
    for row in np.flatnonzero(kept := ~is_made_up):
        rows.pop(images[row].tobytes(), None)
    kept[list(rows.values())] = True
    return {name: array[kept] for name, array in arrays.items()}
