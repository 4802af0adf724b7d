import csv

import numpy as np
import pytest


@pytest.fixture
def save(tmp_path):
    """Writes columns as a table, or as an `.npz` file whose `x` holds all but `y` and `site`."""

    def save(name, **columns):
        path = tmp_path / name
        if path.suffix == ".npz":
            others = {key: columns.pop(key) for key in ("y", "site") if key in columns}
            np.savez(path, x=np.column_stack(list(columns.values())), **others)
        else:
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        return path

    return save
