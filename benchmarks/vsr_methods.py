"""Compares the methods for video on equal steps, paired by seed, and prints the tables of docs/vsr.md.

python benchmarks/vsr_methods.py VIDEOS TEST OUT

VIDEOS holds four videos, which are cut into four sites. Every final model is scored on crops of the clips in TEST.
Given the same OUT again, it goes on where it stopped.
"""

import argparse
import json
import math
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

from harness import markdown
from PIL import Image

from covey.evaluation.comparison.sweep import compare
from covey.evaluation.trained import Trained
from covey.node.storage.run_folder import RunFolder
from covey.tasks.vsr.library import find_clips
from covey.tasks.vsr.scaling import resize

SITES, CLIP_FRAMES, SHORT_SIDE = 4, 8, 180
TEST_FRAMES, TEST_SIDE = 5, 192
COMMON = {
    "task": "vsr",
    "mode": "leader",
    "model": "tiny",
    "rounds": 8,
    "lr": 5e-3,
    "threads": 1,
    "network.timeout": 120,
    "network.give_up": 1200,
    "vsr.crops": 20,
    "vsr.crop": 64,
    "vsr.frames": 4,
    "vsr.zoom": 1.5,
    "vsr.test_crops": 1,
}
SGD = {"optimiser.name": "sgd", "lr": 100.0}
METHODS = {
    "FedAvg": ("fedavg", {}),
    "FedVSR": ("fedvsr", {}),
    "FedVSR, wavelet loss only": ("fedvsr", {"fedvsr.loss_aware": False}),
    "FedVSR, aggregation only": ("fedvsr", {"fedvsr.wavelet_weight": 0.0}),
    "FedProx": ("fedprox", {"fedprox.mu": 1e-3}),
    "FedMedian": ("fedmedian", {}),
    "FedSR": ("fedsr", {}),
    "SCAFFOLD (SGD)": ("scaffold", SGD),
    "FedAvg (SGD)": ("fedavg", SGD),
    "Alone": ("local", {"mode": "gossip"}),
}
CASES = {
    "mild": ("mild", {}),
    "strong": ("strong", {}),
    "degraded site": ("mild", {"vsr.degraded": "0"}),
    "75% lost": ("mild", {"leader.lose": 0.75}),
}
LEFT_OUT = {("Alone", "75% lost"), ("FedAvg (SGD)", "degraded site"), ("FedAvg (SGD)", "75% lost")}


def save(frames, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame.permute(1, 2, 0).numpy()).save(folder / f"{number}.bmp")


def make_sites(videos, out):
    """The same 16 clips twice: a mild site has one from each video, and a strong site has four from one."""
    for (kind, video), part in product(enumerate(find_clips(videos)), range(SITES)):
        start, shrink = video.length * part // SITES, -(-min(video.size) // SHORT_SIDE)
        size = [side // shrink for side in video.size]
        frames = [resize(frame[None], *size)[0] for frame in video.read(range(start, start + CLIP_FRAMES))]
        save(frames, out / "mild" / str(part) / str(kind))
        save(frames, out / "strong" / str(kind) / str(part))


def make_test(source, out):
    for clip in find_clips(source):
        top, left = (max(0, side - TEST_SIDE) // 2 for side in clip.size)
        frames = clip.read(range(TEST_FRAMES))
        save((frame[:, top : top + TEST_SIDE, left : left + TEST_SIDE] for frame in frames), out / clip.path.name)


def gain(folder, alone, test):
    """Luma PSNR over bicubic, of the common model or as the mean over the sites' own. NaN if it diverged."""
    kept = folder / "test.json"
    if json.loads((folder / "summary.json").read_text())["metrics"]["loss"] is None:
        return math.nan
    if not kept.exists():
        nodes = map(str, range(SITES if alone else 1))
        kept.write_text(json.dumps([Trained.load(RunFolder(folder), node).evaluate(str(test)) for node in nodes]))
    return fmean(scores["psnr_y"] - scores["bicubic_psnr_y"] for scores in json.loads(kept.read_text()))


def measure(label, case, seeds, out, changes):
    (method, own), (sites, conditions) = METHODS[label], CASES[case]
    settings = COMMON | {"data": str(out / sites / "{node}")} | own | conditions | changes
    (row,) = compare(None, settings, method, seeds, (), out / "runs")
    return [gain(out / "runs" / run, method == "local", out / "test") for run in row["runs"]]


def spelled(cell):
    if diverged := sum(map(math.isnan, cell)):
        return f"{diverged} of {len(cell)} diverged"
    return f"{fmean(cell):+.3f} ± {stdev(cell):.3f}" if cell else ""


def print_table(title, cells):
    labels = dict.fromkeys(label for label, _ in cells)
    rows = ([label, *(spelled(cells.get((label, case), [])) for case in CASES)] for label in labels)
    print(markdown([[title, *CASES], *rows]))


def paired(one, other):
    return [a - b for a, b in zip(one, other, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos")
    parser.add_argument("test")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=COMMON["rounds"])
    args = parser.parse_args()
    if not (args.out / "test").exists():
        make_sites(args.videos, args.out)
        make_test(args.test, args.out / "test")
    wanted = (cell for cell in product(METHODS, CASES) if cell not in LEFT_OUT)
    gains = {cell: measure(*cell, args.seeds, args.out, {"rounds": args.rounds}) for cell in wanted}
    print_table("dB over bicubic", gains)
    others = {cell: row for cell, row in gains.items() if cell[0] != "FedAvg"}
    print_table("dB over FedAvg", {cell: paired(row, gains["FedAvg", cell[1]]) for cell, row in others.items()})
    harder = {cell: row for cell, row in gains.items() if cell[1] != "mild"}
    print_table("dB over mild", {cell: paired(row, gains[cell[0], "mild"]) for cell, row in harder.items()})


if __name__ == "__main__":
    main()
