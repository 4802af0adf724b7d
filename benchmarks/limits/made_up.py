"""Seeded data that can be learned, in each of the formats."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from nets import CLASSES, LENGTH, WORDS
from PIL import Image

FEATURES = 100


def _noisy(count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    centres, y = random.standard_normal((CLASSES, *shape), np.float32), np.arange(count) % CLASSES
    return 0.3 * centres[y] + random.standard_normal((count, *shape), np.float32), y


def samples_for(net: str, count: int, folder: Path) -> Path:
    """Token ids for a transformer, and images for the others."""
    if net.startswith("transformer"):
        x, y = _noisy(count, (LENGTH,))
        x = (x * 10 + y[:, None] * WORDS / CLASSES).astype(np.int64) % WORDS
    else:
        x, y = _noisy(count, (3, 16, 16))
    np.savez(path := folder / f"{net}-{count}.npz", x=x, y=y)
    return path


def arrays(count: int, folder: Path) -> Path:
    return samples_for("conv", count, folder)


def table(count: int, folder: Path) -> Path:
    """Numbers, a column of categories, and the label."""
    x, y = _noisy(count, (FEATURES,))
    columns = {f"x{number}": column for number, column in enumerate(x.T)}
    columns |= {"side": np.where(x[:, 0] > 0, "left", "right"), "label": np.char.add("class ", y.astype(str))}
    pyarrow.csv.write_csv(pa.table(columns), path := folder / f"{count}.csv")
    return path


def photos(count: int, folder: Path) -> Path:
    """JPEG files of 64 by 64, in a folder for each class."""
    for number, (x, y) in enumerate(zip(*_noisy(count, (8, 8, 3)), strict=True)):
        (place := folder / f"photos-{count}" / str(y)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((x * 40 + 128).clip(0, 255).astype(np.uint8)).resize((64, 64)).save(place / f"{number}.jpg")
    return place.parent
