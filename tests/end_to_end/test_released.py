"""Run folders that a released Covey wrote open, report, predict and resume."""

import csv
import json

import numpy as np
import pytest

from covey import api
from support.clusters import addresses
from support.processes import wait_for
from support.released import RELEASES, Release, finish

pytestmark = pytest.mark.slow

NAMES = ("ash", "elm", "oak")
TABLES = "--data sites/{node}.csv --label kind --epochs 1"
METHOD = """
import time
from pathlib import Path
from covey.methods.trust import Trust

class Held(Trust):
    Nap: float = 0.01

    def train(self, site):
        while site.round == 4 and Path(f"hold-{site.name}").exists():
            Path(f"held-{site.name}").touch()
            time.sleep(self.Nap)
        return super().train(site)
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return Release(RELEASES[request.param], tmp_path_factory.mktemp("release"))


@pytest.fixture(autouse=True)
def tables(workplace):
    """With all that a later release might treat in another way: copies of rows, a wild cell and a rare category."""
    (workplace.folder / "sites").mkdir()
    for seed, name in enumerate((*NAMES, "../new")):
        generator = np.random.default_rng(seed)
        rows = [[*x, "abc"[int(x[1] > 0)], "yn"[int(x[0] > 0)]] for x in generator.normal(size=(120, 3)).round(3)]
        rows[0][2] = 40
        for row in rows[:7]:
            row[3] = "c"
        with (workplace.folder / "sites" / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["a", "b", "c", "group", "kind"], *rows, *rows[:30]])


def stored(workplace, run="run"):
    return {path: path.read_bytes() for path in (workplace.folder / run).glob("nodes/*/events.jsonl")}


def check_opens(workplace, run="run"):
    workplace(f"status {run}")
    workplace(f"report {run} --out page.html")
    assert all(name in (workplace.folder / "page.html").read_text() for name in NAMES)
    assert tuple(api.load(workplace.folder / run).nodes) == NAMES


def check_went_on(workplace, logs, rounds):
    """No node began again, or has lost its log."""
    assert [(node["state"], node["round"]) for node in workplace.summary()["nodes"].values()] == [
        ("finished", rounds)
    ] * len(NAMES)
    assert logs and all(path.read_bytes().startswith(log) for path, log in logs.items())
    for name in NAMES:
        done = [event["round"] for event in workplace.events(name)]
        assert done == sorted(set(done))
    assert workplace.summary()["metrics"]["accuracy"] > 0.7


def predicted(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_a_finished_run_gives_the_same_results_and_goes_on(workplace, release):
    folder = workplace.folder
    release(folder, f"run {TABLES} --rounds 5 --set optimiser.momentum=0.5 --set leader.quorum=2 --audit --out run")
    summary, logs = workplace.summary(), stored(workplace)
    release(folder, "predict run new.csv --node elm --out then.csv")

    check_opens(workplace)
    assert api.load(folder / "run").metrics == summary["metrics"]
    workplace("predict run new.csv --node elm --out now.csv")
    for then, now in zip(predicted(folder / "then.csv"), predicted(folder / "now.csv"), strict=True):
        assert then.items() <= now.items()
    workplace("resume run --rounds 7")
    check_went_on(workplace, logs, 7)
    workplace("run run/config.toml --rounds 1 --out again")


@pytest.mark.parametrize("mode", ["gossip --topology regular:2 --set gossip.redraw_every=2", "async", "leader"])
def test_a_stopped_run_has_a_model_and_resumes(workplace, release, mode):
    folder = workplace.folder
    (folder / "own.py").write_text(METHOD)
    # In async mode nothing else keeps the release's other nodes from using up their rounds before the stop.
    held = NAMES if mode == "async" else ("elm",)
    for name in held:
        (folder / f"hold-{name}").touch()
    running = release.start(folder, f"run {TABLES} --rounds 8 --method own.py:Held --mode {mode} --out run")
    try:
        wait_for(lambda: all((folder / f"held-{name}").exists() for name in held) or running.poll() is not None)
    finally:
        running.terminate()
    finish(running, 130)
    workplace.release()
    logs = stored(workplace)

    check_opens(workplace)
    assert "round 3" in workplace("evaluate run --data new.csv --node elm").out
    workplace("resume run")
    check_went_on(workplace, logs, 8)


def test_a_run_whose_data_has_changed_is_still_refused(workplace, release):
    release(workplace.folder, f"run {TABLES} --rounds 1 --out run")
    (workplace.folder / "new.csv").replace(workplace.folder / "sites" / "oak.csv")
    assert "the data of node oak is not what it was" in workplace("resume run --rounds 2", status=2).err


def test_a_cluster_goes_on_with_its_keys_and_changed_roster(workplace, release):
    folder, hosts = workplace.folder, ",".join(map("=".join, zip(NAMES, addresses(3), strict=True)))
    release(folder, f"init run {TABLES} --rounds 4 --threads 1 --compress int8 --hosts {hosts}")
    release(folder, "topology set run star")
    for node in [release.start(folder, f"node run --name {name}") for name in NAMES]:
        finish(node)
    logs = stored(workplace)

    check_opens(workplace)
    assert json.loads(workplace("status run --json").out)["topology"] == "star"
    for node in [workplace.start(f"node run --name {name} --rounds 6") for name in NAMES]:
        node.wait()
    workplace("gather run")
    check_went_on(workplace, logs, 6)


def test_nodes_that_skipped_the_surveys_go_on_with_the_same_rows(workplace, release):
    folder, hosts = workplace.folder, ",".join(map("=".join, zip(NAMES, addresses(3), strict=True)))
    release(folder, f"init run --data new.csv --label kind --rounds 4 --threads 1 --hosts {hosts}")
    for node in [release.start(folder, f"node run --name {name}") for name in NAMES]:
        finish(node)
    assert not workplace.run().encoding_file.exists()
    for rounds in (5, 6):
        logs = stored(workplace)
        for node in [workplace.start(f"node run --name {name} --rounds {rounds}") for name in NAMES]:
            node.wait()
        workplace("gather run")
        check_went_on(workplace, logs, rounds)


def test_a_comparison_is_reported_and_its_runs_are_not_done_again(workplace, release):
    command = f"compare {TABLES} --rounds 2 --methods local,fedavg --seeds 1 --set optimiser.name=adam --out table"
    release(workplace.folder, command)
    logs = {path: path.read_bytes() for path in workplace.folder.glob("table/*/nodes/*/events.jsonl")}
    workplace("report table --out page.html")
    assert "fedavg" in (workplace.folder / "page.html").read_text()
    workplace(command)
    assert len(logs) == 6
    assert {path: path.read_bytes() for path in workplace.folder.glob("table/*/nodes/*/events.jsonl")} == logs
    assert "are of Covey 0.1.0" in workplace(command.replace("--seeds 1", "--seeds 2")).out
    configs = list(workplace.folder.glob("table/*/config.toml"))
    assert len(configs) == 4 and all("\nlr = 0.1\n" in config.read_text() for config in configs)
