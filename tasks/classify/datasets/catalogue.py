"""The data sets that Covey knows by name."""

import pickle
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ....errors import InputError
from ...common.holdout import FORMAT_1
from ..formats.arrays import Arrays
from ..pool import Array, Pool, Request
from . import leaf, pictures, wearables
from .downloads import cached, download

UCI = "https://archive.ics.uci.edu/static/public"
MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist"
QMNIST = "https://raw.githubusercontent.com/facebookresearch/qmnist/master"

PARSING_ERRORS = (ValueError, TypeError, IndexError, EOFError, OSError)
ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, pickle.UnpicklingError)


@dataclass(frozen=True, eq=False)
class NamedDataset:
    """A public data set: where to get it, how to parse it, and the split and model that it is usually run with."""

    name: str
    parse: Callable[[Path], dict[str, Array]]
    classes: list[str]
    split: str
    model: str | None = None
    """The built-in model that was published with it."""
    standardise: bool = False
    embedded: Path | None = None
    checksums: dict[str, str] = field(default_factory=dict)
    """The checksum of each file to download, by its URL."""
    without_repeats: Callable[[dict[str, Array]], dict[str, Array]] = dict
    """Removes repeated samples, for a data set whose files may hold one twice."""

    def _arrays(self, path: Path | None) -> dict[str, Array]:
        if path is None and self.embedded:
            return self.parse(self.embedded)
        if path is None and not self.checksums:
            raise InputError(
                f"{self.name} has no download that can be checked; fetch it and use --data {self.name}:PATH"
            )
        path = path or download(self.name, self.checksums)
        try:
            return cached(self.name, path, self._parse_and_check)
        except KeyError as error:
            problem = f"{error} is missing"
        except (*PARSING_ERRORS, *ARCHIVE_ERRORS) as error:
            problem = "it is not a whole zip or tar file" if isinstance(error, tarfile.TarError) else str(error)
        raise InputError(f"{path}: cannot be read as {self.name}: {problem}; give the set's own archive or folder")

    def _parse_and_check(self, path: Path) -> dict[str, Array]:
        arrays = self.parse(path)
        if len({len(array) for array in arrays.values()}) > 1:
            raise ValueError("its files differ in their numbers of rows")
        if arrays["y"].min() < 0 or arrays["y"].max() >= len(self.classes):
            raise ValueError(f"it has labels beyond the set's {len(self.classes)} classes")
        return arrays

    def read(self, path: Path | None, request: Request) -> Pool:
        """Return the data set from `path`, or download it. Raises an InputError if its files are damaged."""
        groups, source = self._arrays(path), str(path or self.name)
        if not request.encoding.get(FORMAT_1):  # a run that began with the repeats must go on with them
            groups = self.without_repeats(groups)
        x, y, recordings = groups.pop("x"), groups.pop("y"), groups.pop("recording", None)
        inputs = Arrays(source, x, pixels=x.dtype.kind == "u", standardise=self.standardise and request.options.scale)
        overlap = int(recordings is not None)  # all these sets' windows overlap by half
        return Pool(source, inputs, y, self.classes, groups=groups, overlap=overlap, recordings=recordings)


_DATASETS = [
    NamedDataset("watch", wearables.parse_watch, wearables.WATCH_CLASSES, "by:subject", embedded=wearables.WATCH_FILE),
    NamedDataset(
        "uci-har",
        wearables.parse_uci_har,
        wearables.HAR_CLASSES,
        "by:subject",
        standardise=True,
        checksums={
            f"{UCI}/240/human+activity+recognition+using+smartphones.zip": (
                "sha256:c00b803081a5c797cd5e4b83700a9810b38d53d9d84e01917e090e1fdbc81031"
            )
        },
    ),
    NamedDataset(
        "hapt",
        wearables.parse_hapt,
        wearables.HAPT_CLASSES,
        "by:subject",
        checksums={
            f"{UCI}/341/smartphone+based+recognition+of+human+activities+and+postural+transitions.zip": (
                "sha256:4ac4ae064227c07045a99551876b54d204837e995e298b6488559e209b3deb09"
            )
        },
    ),
    NamedDataset(
        "pamap2",
        wearables.parse_pamap2,
        list(wearables.PAMAP2_ACTIVITIES.values()),
        "by:subject",
        model="pamap2-mlp",
        standardise=True,
        checksums={
            f"{UCI}/231/pamap2+physical+activity+monitoring.zip": (
                "sha256:76b3580bd5a804121f507717cb498c66a312ef5c774f4a78ac470e6558add352"
            )
        },
    ),
    NamedDataset(
        "ppg-dalia",
        wearables.parse_ppg_dalia,
        wearables.DALIA_CLASSES,
        "by:subject",
        model="ppg-dalia-mlp",
        standardise=True,
        checksums={
            f"{UCI}/495/ppg+dalia.zip": "sha256:5772387956e34e2e2dc4c2ddbeb98cb70569d5112fa4c13ee98a17680b84a1f3"
        },
    ),
    NamedDataset(
        "mnist",
        pictures.parse_mnist,
        list("0123456789"),
        "iid",
        checksums={
            f"{MNIST}/train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
            f"{MNIST}/train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
            f"{MNIST}/t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
            f"{MNIST}/t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
            f"{QMNIST}/qmnist-train-labels-idx2-int.gz": "md5:0058f8dd561b90ffdd0f734c6a30e5e4",
            f"{QMNIST}/qmnist-test-labels-idx2-int.gz": "md5:5b5b05890a5e13444e108efe57b788aa",
        },
    ),
    NamedDataset(
        "femnist", pictures.parse_femnist, pictures.FEMNIST_CLASSES, "by:writer", without_repeats=leaf.without_repeats
    ),
    NamedDataset(
        "cifar10",
        pictures.parse_cifar10,
        pictures.CIFAR_CLASSES,
        "iid",
        checksums={"https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz": "md5:c58f30108f718f92721af3b95e74349a"},
    ),
]
DATASETS = {dataset.name: dataset for dataset in _DATASETS}
