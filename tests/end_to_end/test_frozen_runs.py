"""Real daemons with frozen tensors and unusual state: their files, their memory, and resuming."""

import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from covey.evaluation.trained import Trained
from covey.node.storage.saved_models import stated_round
from support import frozen_models
from support.processes import wait_for
from support.released import RELEASES, Release, finish

HELD = """
import time
from pathlib import Path
from covey.methods.fedavg import FedAvg

class Held(FedAvg):
    def train(self, site):
        while site.round == 3 and Path("hold").exists():
            Path(f"held-{site.name}").touch()
            time.sleep(0.01)
        return super().train(site)
"""
BASE = "base.2.weight"


@pytest.fixture(autouse=True)
def inputs(workplace):
    labels = np.arange(240) % 3
    points = 3 * np.eye(6)[labels] + np.random.default_rng(0).normal(size=(240, 6))
    np.savez(workplace.folder / "data.npz", x=points.astype("float32"), y=labels)
    (workplace.folder / "net.py").write_text(Path(frozen_models.__file__).read_text())
    (workplace.folder / "held.py").write_text(HELD)
    (workplace.folder / "hold").touch()


def command(model, options="", nodes=2):
    small = f"--nodes {nodes} --rounds 4 --epochs 1 --lr 0.01 --set checkpoint.every=0 --out run"
    return f"run --data data.npz --model net.py:{model} --method held.py:Held {small} {options}"


def await_round_3(workplace, nodes=2):
    wait_for(lambda: len(list(workplace.folder.glob("held-*"))) == nodes, "every node at round 3")


def let_go(workplace):
    (workplace.folder / "hold").unlink()


def test_only_the_model_at_a_stop_or_a_finish_holds_the_frozen_base_and_every_file_can_be_used(workplace):
    running = workplace.start(command("Adapted"))
    node = workplace.run().node("0")
    workplace.wait_for(lambda: stated_round(node.model) == 2, "model of round 2")
    assert BASE not in load_file(node.model)
    on_the_way = Trained.load(workplace.run(), "0").model.state_dict()
    os.kill(running.pid, signal.SIGTERM)
    running.wait(130)

    frozen_models.Adapted(6, 3).load_state_dict(stopped := load_file(node.model))
    torch.testing.assert_close(stopped, dict(on_the_way), rtol=0, atol=0)
    assert all(path.stat().st_size < stopped[BASE].nbytes / 4 for path in node.path.glob("checkpoint-*"))
    node.model.unlink()
    torch.testing.assert_close(Trained.load(workplace.run(), "0").model.state_dict(), on_the_way, rtol=0, atol=0)

    source = (net := workplace.folder / "net.py").read_text()
    net.write_text(source.replace("[0.0, masked]", "[1.0, masked]"))
    for refused in ("resume run", "evaluate run --node 0 --data data.npz"):
        assert "now builds mask with other values" in workplace(refused, status=2).err
    net.write_text(source)
    let_go(workplace)
    workplace("resume run")
    assert load_file(node.model)[BASE].equal(stopped[BASE])
    assert workplace.summary()["metrics"]["accuracy"] > 0.8


def test_a_frozen_tensor_that_changes_late_is_named_in_the_summary(workplace):
    let_go(workplace)
    assert "teacher.weight seemed frozen" in workplace(command("Late", "--batch-size 16")).out
    assert [warning["kind"] for warning in workplace.summary()["warnings"]].count("unfrozen") == 1


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")
def test_state_that_is_no_dense_tensor_is_restored_from_the_model_file_and_from_a_checkpoint(workplace):
    let_go(workplace)
    workplace(command("Stateful"))
    node = workplace.run().node("0")
    seen = 4 * workplace.events("0", "start")[0]["samples"]["train"]
    assert Trained.load(workplace.run(), "0").model.seen == {"samples": seen}
    node.model.unlink()
    assert Trained.load(workplace.run(), "0").model.seen == {"samples": seen}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_four_nodes_hold_a_frozen_base_once(workplace):
    workplace.start(command("large", nodes=4))
    await_round_3(workplace, nodes=4)
    own = [psutil.Process(workplace.pid(name)).memory_full_info().uss for name in "0123"]
    assert max(own) < frozen_models.LARGE_BYTES / 2


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--compress topk:0.1", "--mode leader --compress bf16", "--method local"])
def test_a_run_of_0_1_0_whose_checkpoints_hold_frozen_tensors_resumes(workplace, tmp_path_factory, options):
    release = Release(RELEASES["0.1.0"], tmp_path_factory.mktemp("release"))
    if "local" in options:
        release(workplace.folder, command("finite", options))
    else:
        running = release.start(workplace.folder, command("finite", options))
        try:
            await_round_3(workplace)
        finally:
            running.terminate()
        finish(running, 130)
    let_go(workplace)
    node = workplace.run().node("0")
    before = Trained.load(workplace.run(), "0").model.state_dict()
    with (workplace.folder / "net.py").open("a") as file:
        file.write("# an edit makes a resume compare the shapes with those on record\n")

    workplace("resume run --rounds 6")
    rounds = [event["round"] for event in workplace.events("0")]
    assert rounds == [1, 2, 3, 4, 5, 6]
    assert not workplace.events("0", "dropped") and not workplace.events("0", "damaged")
    torch.testing.assert_close(load_file(node.model)[BASE], before[BASE], rtol=0.01, atol=0)
    assert workplace.summary()["metrics"]["accuracy"] > 0.8


@pytest.mark.slow
def test_a_method_of_0_1_0_that_stored_frozen_tensors_resumes_to_the_same_bits(workplace, tmp_path_factory):
    release, folder = Release(RELEASES["0.1.0"], tmp_path_factory.mktemp("release")), workplace.folder
    (folder / "own.py").write_text(
        "from covey.methods.base import Method\n"
        "class Smoothed(Method):\n"
        "    def combine(self, site, updates):\n"
        "        outcome = super().combine(site, updates)\n"
        "        for block, last in zip(outcome.weights.floats, site.memory.get('last', outcome.weights.floats)):\n"
        "            block.lerp_(last, 0.5)\n"
        "        site.memory['last'] = [block.clone() for block in outcome.weights.floats]\n"
        "        assert len(site.start.floats) == 2\n"
        "        return outcome\n"
    )
    release(folder, command("finite", "--method own.py:Smoothed"))
    shutil.copytree(folder / "run", folder / "copy")
    release(folder, "resume copy --rounds 6")
    workplace("resume run --rounds 6")
    now, then = (load_file(workplace.run(run).node("0").model) for run in ("run", "copy"))
    torch.testing.assert_close(now, then, rtol=0, atol=0)
