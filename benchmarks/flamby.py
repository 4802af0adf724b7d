"""FedAvg and FedYogi on two of FLamby's data sets, through real daemons, beside the published figures.

python benchmarks/flamby.py DATA OUT [--seeds N]

DATA has the folders heart/, with UCI's four processed.*.data files, and tcga-brca/, with FLamby's brca.csv and
train_test_split.csv. All settings are FLamby's. Give the same command again to go on.
"""

import argparse
import shutil
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import flamby_tasks
import torch
from flamby_tasks import Heart, TcgaBrca
from harness import markdown

from covey.api import Result, load, run

FIRST_SEED = 42
YOGI = {"fedyogi.beta1": 0.9, "fedyogi.beta2": 0.999, "fedyogi.tau": 1e-8}
# A busy machine must not pass over a slow node.
COMMON = {"steps": 100, "mode": "leader", "threads": 1, "network.timeout": 120}


class DataSet(NamedTuple):
    title: str
    task: type[Heart | TcgaBrca]
    settings: dict[str, Any]


class Study(NamedTuple):
    folder: str
    settings: dict[str, Any]
    published: tuple[str, str]
    """Over sites and pooled: the mean and standard deviation of the five seeds in FLamby's result files."""


DATA_SETS = {
    "heart": DataSet("Heart, accuracy", Heart, {"batch_size": 4, "rounds": 15}),
    "tcga-brca": DataSet("TCGA-BRCA, C-index", TcgaBrca, {"batch_size": 8, "rounds": 5}),
}
STUDIES = [
    Study("heart", {"method": "fedavg", "lr": 0.001}, ("0.685 ± 0.028", "0.748 ± 0.027")),
    Study(
        "heart", {"method": "fedyogi", "lr": 0.003162, "fedyogi.lr": 0.01, **YOGI}, ("0.731 ± 0.013", "0.779 ± 0.015")
    ),
    Study("tcga-brca", {"method": "fedavg", "lr": 0.1}, ("0.732 ± 0.181", "0.735 ± 0.175")),
    Study(
        "tcga-brca", {"method": "fedyogi", "lr": 0.01, "fedyogi.lr": 0.1, **YOGI}, ("0.815 ± 0.026", "0.842 ± 0.017")
    ),
]


def finished_run(study: Study, data: Path, seed: int, out: Path) -> Result:
    """Return the study's run with this seed. One that has finished before is not repeated."""
    folder, data_set = out / f"{study.folder}-{study.settings['method']}-{seed}", DATA_SETS[study.folder]
    if (folder / "summary.json").exists() and {node.state for node in load(folder).nodes.values()} == {"finished"}:
        return load(folder)
    shutil.rmtree(folder, ignore_errors=True)
    task, settings = f"{flamby_tasks.__file__}:{data_set.task.__name__}", COMMON | data_set.settings | study.settings
    return run(task=task, data=data, nodes=data_set.task.sites, seed=seed, settings=settings, out=folder, quiet=True)


def scores(study: Study, data: Path, seed: int, out: Path) -> tuple[float, float]:
    """Return the final model's mean score over the sites' test rows, and its score on them pooled."""
    task, model = DATA_SETS[study.folder].task, finished_run(study, data, seed, out).model()
    with torch.no_grad():
        tests = (task.rows(data, site)[1] for site in (*range(task.sites), None))
        *by_site, pooled = (task.headline(model(inputs), targets) for inputs, targets in tests)
    return fmean(by_site), pooled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error("a standard deviation needs at least 2 seeds")
    if missing := [f"{folder}/" for folder in DATA_SETS if not (arguments.data / folder).is_dir()]:
        parser.error(f"{arguments.data} has no {' and no '.join(missing)}")
    rows = [["Data", "Method", "Mean over sites", "Published", "Pooled", "Published"]]
    for study in STUDIES:
        data, seeds = (arguments.data / study.folder).resolve(), range(FIRST_SEED, FIRST_SEED + arguments.seeds)
        columns = zip(*(scores(study, data, seed, arguments.out) for seed in seeds), strict=True)
        sites, pooled = (f"{fmean(column):.3f} ± {stdev(column):.3f}" for column in columns)
        title, method = DATA_SETS[study.folder].title, f"`{study.settings['method']}`"
        rows.append([title, method, sites, study.published[0], pooled, study.published[1]])
    print(markdown(rows), end="")


if __name__ == "__main__":
    main()
