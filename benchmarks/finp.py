"""The comparisons behind docs/finp.md, each through real daemons. Give the same command again to go on.

python benchmarks/finp.py OUT [STUDY ...] [--uci-har PATH] [--cifar10 PATH] [--mnist PATH]
"""

import argparse
from pathlib import Path
from typing import Any

from covey.evaluation.comparison.sweep import compare

SEEDS = 3
MODELS = Path(__file__).resolve().with_name("finp_models.py")

# The last two keep a busy machine from passing over a slow node, and save writing checkpoints.
COMMON = {"nodes": 10, "rounds": 20, "epochs": 5, "batch_size": 64, "mode": "leader", "threads": 1}
COMMON |= {"network.timeout": 120, "checkpoint.every": 600}
STUDIES: dict[str, dict[str, Any]] = {
    "uci-har": {"split": "by:subject", "classify.groups_per_node": 1, "model": f"{MODELS}:har"},
    "cifar10": {
        "split": "dirichlet:0.5",
        "classify.samples": 300,
        "classify.test_samples": 200,
        "model": f"{MODELS}:Tiles",
    },
    "mnist": {"split": "by:writer", "classify.groups_per_node": 1},
}
PAPERS_RULE = {"rank": "two-sided", "discount": 1, "balance": False, "drift": 0, "average": False}
PAPERS_BETA = {"uci-har": 2, "cifar10": 0.1, "mnist": 0.75}
PAPERS_CLIP = {"uci-har": 5, "cifar10": 1.75}
FIGURES = ("sia_accuracy", "eod", "eod_chance", "cov", "fi", "fi_loss", "tracking_accuracy", "mia_accuracy")
COLUMNS = ["accuracy", *(f"privacy.{key}" for key in (*FIGURES, "chained_accuracy", "model_accuracy"))]


def contenders(study: str) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each row's method, and that method's settings."""
    rows: dict[str, tuple[str, dict[str, Any]]] = {"fedavg": ("fedavg", {}), "finp": ("finp", {})}
    if study != "mnist":
        rows |= {
            "client": ("finp", {"part": "client"}),
            "server": ("finp", {"part": "server"}),
            "pca": ("finp", {"aggregation": "pca"}),
            "dpsgd": ("dpsgd", {"clip": PAPERS_CLIP[study]}),
            "fedalign": ("fedalign", {}),
        }
    return rows | {
        "published": ("finp", PAPERS_RULE | {"penalty": "rownorm", "beta": PAPERS_BETA[study]}),
        "alone": ("local", {}),
    }


def read_arguments(description: str, parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Adds the choice of studies to a parser. Returns the arguments, and the settings of each chosen study."""
    parser.description, parser.formatter_class = description, argparse.RawDescriptionHelpFormatter
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"{', '.join(STUDIES)}; all by default")
    for name in STUDIES:
        parser.add_argument(f"--{name}", dest=name, metavar="PATH", help="a local copy, in place of the download")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - STUDIES.keys():
        parser.error(f"no such study: {', '.join(sorted(unknown))}")
    sources = {name: f"{name}:{path}" if (path := vars(arguments)[name]) else name for name in STUDIES}
    return arguments, {name: COMMON | STUDIES[name] | {"data": sources[name]} for name in arguments.studies or STUDIES}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", help="only these, with commas between")
    arguments, studies = read_arguments(__doc__, parser)
    for study, settings in studies.items():
        print(f"\n{study} | {' | '.join(COLUMNS)}")
        for label, (method, own) in contenders(study).items():
            if arguments.rows and label not in arguments.rows.split(","):
                continue
            given = settings | {f"{method}.{key}": value for key, value in own.items()} | {"audit": method != "local"}
            (row,) = compare(None, given, method, SEEDS, [], arguments.out / f"{study}-{label}")
            cells = (f"{row['mean'][key]:.3f} ± {row['sd'][key]:.3f}" for key in COLUMNS if key in row["mean"])
            print(f"{label} | {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
