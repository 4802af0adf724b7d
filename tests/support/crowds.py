"""Drawn people, who differ in the colours of their clothes, and a tiny backbone that can tell them apart."""

from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from covey.seeds import derive_seed

TINY = f"{Path(__file__)}:tiny"
SMALL = {"height": 32, "steps": 4, "shots": 2}
SMALL_OPTIONS = f"--task reid --model {TINY} --batch-size 8 --threads 1" + "".join(
    f" --set reid.{key}={value}" for key, value in SMALL.items()
)


def tiny():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 24, 3, 2, 1), nn.ReLU())


def portrait(path, person, camera=0):
    """The clothes depend on the person, the light on the camera, and the background on the file."""
    clothes = np.random.default_rng(derive_seed(0, str(person))).integers(40, 216, (2, 3))
    chance = np.random.default_rng(derive_seed(0, path.name, str(person)))
    pixels = chance.integers(88, 168, 3) + chance.normal(0, 12, (32, 16, 3))
    pixels[6:18, 3:13], pixels[18:, 4:12] = clothes
    path.parent.mkdir(parents=True, exist_ok=True)
    format = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    Image.fromarray((pixels * (1 - 0.1 * camera)).clip(0, 255).astype(np.uint8)).save(path, format)


def crowd(folder, people, name="{person:04}_c{camera}s1_{shot:06}_00.png", cameras=(1, 2), shots=2):
    """Images named by a pattern, in which `count` runs from 1 over each person's images."""
    for person in people:
        for count, (camera, shot) in enumerate(((camera, shot) for camera in cameras for shot in range(shots)), 1):
            file = folder / name.format(person=person, camera=camera, shot=shot, count=count)
            portrait(file, f"{folder.name} {person}", camera)
    return folder


def market(folder, train=range(1, 9), test=range(11, 15)):
    name = "{person:04}_c{camera}s1_{shot:06}_0%d.png"
    crowd(folder, train, "bounding_box_train/" + name % 1)
    crowd(folder, test, "bounding_box_test/" + name % 1)
    return crowd(folder, test, "query/" + name % 0, shots=1)


def sites(folder, names="abc", people=12):
    for number, name in enumerate(names):
        crowd(folder / "sites" / name, range(1, people + 2 * number + 1))
    return str(folder / "sites" / "{node}")


def pose(hidden=(), flag=0.9):
    """The flat joints of someone who stands upright in a portrait."""
    rows = [3] * 5 + [y for y in (7, 12, 16, 18, 24, 30) for _ in "lr"]
    return [v for joint, y in enumerate(rows) for v in (6 + 4 * (joint % 2), y, 0 if joint in hidden else flag)]
