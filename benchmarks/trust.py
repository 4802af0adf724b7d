"""The comparisons behind docs/trust.md, each through real daemons. Give the same command again to go on.

python benchmarks/trust.py OUT [STUDY ...] [--uci-har PATH] [--mnist PATH]
python benchmarks/trust_tables.py OUT
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from covey.evaluation.comparison.sweep import compare, format_comparison

SEEDS = 3
RIGHT_PEERS = f"{Path(__file__).resolve().with_name('trust_oracle.py')}:RightPeers"
RIVALS = "local,fedavg,murmura,trust"
DEFENCES = "fedavg,murmura,krum,trimmed-mean,balance,ubar,sketchguard"
KINDS = ("absent", "noise", "deviation", "flip", "nan", "overconfident", "alie", "turncoat")
SPLITS = "iid,dirichlet:0.1,dirichlet:0.5,dirichlet:1.0,by:subject"

# At a constant rate the last round's accuracy swings by more than the differences that are being measured.
# The rest keeps a busy machine from passing over a slow node, and saves writing checkpoints.
COMMON = {"optimiser.schedule": "cosine", "network.timeout": 120, "checkpoint.every": 600}
FEW = {"classify.samples": 150, "classify.test_samples": 200}
DATA: dict[str, dict[str, Any]] = {
    "har150": {"data": "uci-har", "split": "iid", "rounds": 10, **FEW},
    "har": {"data": "uci-har", "split": "iid", "rounds": 5},
    "watch": {"data": "watch", "split": "by:subject", "rounds": 10},
    "mnist": {"data": "mnist", "split": "by:writer", "rounds": 10, "classify.groups_per_node": 3, **FEW},
}


class Study(NamedTuple):
    settings: dict[str, Any]
    methods: str
    axes: list[str]


def studies() -> dict[str, Study]:
    found = {}
    for name, settings in DATA.items():
        splits = SPLITS if settings["data"] == "uci-har" else settings["split"]
        found[f"{name}-splits"] = Study(settings, RIVALS, [f"split={splits}"])
        found[f"{name}-groups"] = Study(settings | {"classify.label_groups": 2}, f"{RIVALS},{RIGHT_PEERS}", [])
        for fraction in (0.3, 0.5):
            attacks = "attack=" + ",".join(f"{kind}:{fraction}" for kind in KINDS)
            for topology in ("full", "ring"):
                found[f"{name}-{topology}-{fraction}"] = Study(settings | {"topology": topology}, "trust", [attacks])
    # The evidential loss has smaller gradients than cross-entropy, so murmura also gets a higher rate.
    found["murmura-rate"] = Study(DATA["har150"] | {"lr": 0.5}, "murmura", [f"split={SPLITS}"])
    found["defences"] = Study(DATA["har150"], DEFENCES, ["attack=flip:0.5"])
    skewed = DATA["har150"] | {"split": "dirichlet:0.5"}
    found["murmura-self-weight"] = Study(skewed, "murmura", ["murmura.self_weight=0.3,0.7"])
    found["murmura-threshold"] = Study(skewed, "murmura", ["murmura.threshold=0.1,0.5"])
    found["trust-caution"] = Study(skewed, "trust", ["trust.caution=1,10"])
    found["trust-reject-below"] = Study(skewed, "trust", ["trust.reject_below=0.1,0.5"])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"{', '.join(studies())}; all by default")
    parser.add_argument("--uci-har", metavar="PATH", help="a local copy, in place of the download")
    parser.add_argument("--mnist", metavar="PATH", help="a local copy, in place of the download")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - studies().keys():
        parser.error(f"no such study: {', '.join(sorted(unknown))}")
    paths = {"uci-har": arguments.uci_har, "mnist": arguments.mnist}
    for name in arguments.studies or studies():
        settings, methods, axes = studies()[name]
        data = ":".join(filter(None, [settings["data"], paths.get(settings["data"])]))
        rows = compare(None, COMMON | settings | {"data": data}, methods, SEEDS, axes, arguments.out / name)
        print(name, format_comparison(rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
