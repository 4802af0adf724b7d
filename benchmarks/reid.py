"""FedARKS, its halves and its baselines on sites that no node trained on. Given the same folder again, it goes on.

python benchmarks/reid.py OUT 'sources/{node}' UNSEEN_SITE...
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, stdev

from covey.api import load, run

COMMON = {"rounds": 10, "lr": 1e-3, "reid": {"height": 64, "last_stride": 2, "erasing": 0, "test_images": 64}}
ROWS = {
    "untrained backbone": ({"method": "fedpav", "rounds": 1, "epochs": 0}, 1),
    "`local`": ({"method": "local"}, 1),
    "`fedpav`": ({"method": "fedpav"}, 3),
    "RK only": ({"method": "fedarks", "fedarks.ks": False}, 1),
    "KS only": ({"method": "fedarks", "fedarks.rk": False}, 1),
    "`fedarks`": ({"method": "fedarks"}, 3),
}


def scores(arguments, row, seed):
    """By unseen site. Training alone gives each node a model, and their scores are averaged."""
    folder = arguments.out / f"{row.strip('`').replace(' ', '-')}-{seed}"
    if not (folder / "summary.json").exists():
        settings = COMMON | ROWS[row][0]
        run(out=folder, task="reid", data=arguments.sources, seed=seed, device=arguments.device, settings=settings)
    result, found = load(folder), {}
    assert all(len(node.rounds) == (COMMON | ROWS[row][0])["rounds"] for node in result.nodes.values())
    for site in arguments.unseen:
        if not (file := folder / f"on-{site.name}.json").exists():
            nodes = result.nodes if row == "`local`" else [None]
            file.write_text(json.dumps([result.evaluate(site, node, device=arguments.device) for node in nodes]))
        found[site] = {key: 100 * fmean(own[key] for own in json.loads(file.read_text())) for key in ("map", "rank1")}
    return found


def shown(values):
    return f"{fmean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("sources")
    parser.add_argument("unseen", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    measured = {row: [scores(arguments, row, seed) for seed in range(seeds)] for row, (_, seeds) in ROWS.items()}
    columns = [(site, key) for site in arguments.unseen for key in ("map", "rank1")]
    print("| | Seeds |", " | ".join(f"{site.name} {key}" for site, key in columns), "|")
    print("| --- | --- |" + " --- |" * len(columns))
    for row, seeds in measured.items():
        print(
            f"| {row} | {len(seeds)} |", " | ".join(shown([s[site][key] for s in seeds]) for site, key in columns), "|"
        )
