"""What re-identification costs: the part branch, feeding the trainer, and scoring at the size of published sets.

python benchmarks/reid_speed.py [--device cuda] [--model resnet18] [--site FOLDER]
"""

import argparse
import multiprocessing
import resource
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from covey.node.config.schema import Config
from covey.node.learning.preparation import prepare
from covey.tasks.reid.ranking import Seen, retrieval_scores

SIZES = {"Market-1501": (3_368, 15_913, 750, 6), "MSMT17": (11_659, 82_161, 3_060, 15)}
WIDTH = 2048


def seconds(work, device="cpu"):
    began = time.perf_counter()
    work()
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def noise_site(folder):
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (400, 128, 64, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{number // 4 + 1:04}_c{number % 2 + 1}_{number}.jpg")
    return folder


def training(site, model, device, repeats):
    def one_step(method):
        tables = {"reid": {"steps": 1 if device == "cpu" else 20}, "fedarks": {"ks": False}}
        config = Config(task="reid", method=method, model=model, data=str(site), device=device, tables=tables)
        experiment = prepare(config, ["0"], ["0"])
        node = experiment.site("0", experiment.model, torch.device(device))
        steps = experiment.task.options.steps
        batches = lambda: list(node.task.batches(node.data.train, node.batch_size, torch.Generator()))  # noqa: E731
        return lambda: seconds(lambda: experiment.method.train(node), device) / steps, lambda: seconds(batches) / steps

    (plain, feeding), (guided, _) = one_step("fedpav"), one_step("fedarks")
    pairs = [(plain(), guided()) for _ in range(repeats + 1)][1:]
    step = median(without for without, _ in pairs)
    print(f"{model} on {device}, one thread: a step takes {step * 1000:.0f} ms")
    print(f"the part branch adds {median(b / a - 1 for a, b in pairs):.1%}")
    print(f"making the batch is {median(feeding() for _ in range(repeats)) / step:.1%} of a step")


def scoring(name):
    queries, gallery, people, cameras = SIZES[name]
    torch.manual_seed(0)
    # Features that know nothing are the worst case, since nearly the whole gallery then has to be sorted.
    sides = [
        Seen(torch.randn(n, WIDTH), torch.randint(people, (n,)), torch.randint(cameras, (n,)))
        for n in (queries, gallery)
    ]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    took = seconds(lambda: retrieval_scores(*sides))
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3
    sample = sides[0].features[:400]
    bare = seconds(lambda: sample @ sides[1].features.T) * queries / len(sample)
    print(f"{name}, {queries} x {gallery} x {WIDTH}: {took:.1f} s, {took / bare:.2f}x the bare product, {grown:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["training", *SIZES])
    parser.add_argument("--site", type=Path, help="Real images. Unset, noise is used.")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    for name in (name for name in SIZES if name in arguments.parts):
        (child := multiprocessing.get_context("fork").Process(target=scoring, args=(name,))).start()
        child.join()
    if "training" in arguments.parts:
        with TemporaryDirectory() as scratch:
            training(arguments.site or noise_site(Path(scratch)), arguments.model, arguments.device, arguments.repeats)
