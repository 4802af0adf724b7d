"""Parsers of the image sets. Each gives `x` as bytes in channel, row, column order, `y`, and perhaps `writer`."""

import gzip
import io
import json
import string
from pathlib import Path, PurePosixPath

import numpy as np

from ...common.image_files import pixels_of
from ..pool import Array
from .downloads import members, unpickle_arrays

FEMNIST_CLASSES = list(string.digits + string.ascii_uppercase + string.ascii_lowercase)
CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def _idx(content: bytes) -> Array:
    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    kind, dimensions = content[2:4]
    shape = np.frombuffer(content, ">i4", dimensions, offset=4)
    return np.frombuffer(content, "u1" if kind == 8 else ">i4", offset=4 + 4 * dimensions).reshape(shape)


def parse_mnist(path: Path) -> dict[str, Array]:
    pattern = r"((train|t10k)-(images|labels)|qmnist-(train|test)-labels)[-.]idx\d-(ubyte|int)(\.gz)?"
    files = {PurePosixPath(name).name.lower().partition("idx")[0][:-1]: data for name, data in members(path, pattern)}
    images = [_idx(files[f"{part}-images"]) for part in ("train", "t10k")]
    y = np.concatenate([_idx(files[f"{part}-labels"]) for part in ("train", "t10k")]).astype(np.int64)
    arrays = {"x": np.concatenate(images)[:, None], "y": y}
    if {"qmnist-train-labels", "qmnist-test-labels"} <= files.keys():
        # QMNIST's test part goes on beyond MNIST's.
        tables = [
            _idx(files[f"qmnist-{part}-labels"])[: len(x)] for part, x in zip(("train", "test"), images, strict=True)
        ]
        digits, _, writers = np.concatenate(tables).astype(np.int64).T[:3]
        if not np.array_equal(digits, y):
            raise ValueError("the QMNIST label files do not match the MNIST ones")
        arrays["writer"] = writers
    return arrays


def parse_femnist(path: Path) -> dict[str, Array]:
    # LEAF's `train` and `test` repeat what is in `all_data`, so each writer's images are kept once.
    images: dict[tuple[str, bytes], int] = {}
    for _, content in members(path, r"[^/]*\.json"):
        for writer, own in json.loads(content)["user_data"].items():
            pixels = (np.array(own["x"], np.float32).reshape(-1, 784) * 255).round().astype(np.uint8)
            images |= {(writer, image.tobytes()): label for image, label in zip(pixels, own["y"], strict=True)}
    if not images:
        raise ValueError("it holds none of LEAF's JSON files")
    x = np.frombuffer(b"".join(image for _, image in images), np.uint8).reshape(-1, 1, 28, 28)
    return {
        "x": x,
        "y": np.array(list(images.values()), np.int64),
        "writer": np.array([writer for writer, _ in images]),
    }


def parse_cifar10(path: Path) -> dict[str, Array]:
    batches, pictures = {}, {}
    for name, content in members(path, rf"data_batch_\d|test_batch|({'|'.join(CIFAR_CLASSES)})/[^/]+\.(jpe?g|png)"):
        if PurePosixPath(name).suffix:
            label = CIFAR_CLASSES.index(PurePosixPath(name).parent.name.lower())
            pictures[name] = pixels_of(io.BytesIO(content), name, [3, 32, 32])[None], [label]
        else:
            batch = unpickle_arrays(content)
            batches[name] = batch["data"].reshape(-1, 3, 32, 32), batch["labels"]
    if not (found := batches or pictures):
        raise ValueError("it holds neither the pickled batches nor a folder for each class")
    x, y = zip(*(found[name] for name in sorted(found)), strict=True)
    return {"x": np.concatenate(x), "y": np.concatenate(y).astype(np.int64)}
