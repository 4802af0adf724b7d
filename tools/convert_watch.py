"""Writes the embedded `watch` data from the seglearn 1.2.5 wheel.

pip download --no-deps seglearn==1.2.5
python tools/convert_watch.py seglearn-1.2.5-py3-none-any.whl
"""

import argparse
import zipfile

import numpy as np

from covey.tasks.classify.datasets.downloads import unpickle_arrays
from covey.tasks.classify.datasets.wearables import WATCH_FILE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel")
    with zipfile.ZipFile(parser.parse_args().wheel) as wheel, wheel.open("seglearn/data/watch_dataset.npy") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        data = unpickle_arrays(file.read()).item()
    np.savez_compressed(
        WATCH_FILE,
        readings=np.concatenate(data["X"]).astype(np.float16),
        lengths=np.array([len(recording) for recording in data["X"]], np.int64),
        exercise=np.array(data["y"], np.int64),
        subject=np.array(data["subject"], np.int64),
    )


if __name__ == "__main__":
    main()
