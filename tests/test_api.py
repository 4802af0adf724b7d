import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

from covey import api
from covey.node.storage.run_folder import RunFolder
from support.processes import TOY, is_gone, wait_for

SMALL = {"task": f"{TOY}:Gated", "method": "fedavg", "nodes": 2, "epochs": 1}


def test_a_run_finishes_after_threaded_torch_work_and_gives_its_results(tmp_path, capfd):
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        matrix = torch.randn(1000, 1000, requires_grad=True)
        (matrix @ matrix).sum().backward()
        (tmp_path / "base.toml").write_text("rounds = 3\nseed = 5\n")
        settings = {"toy": {"model": "plain", "raises": ("a b", 'c"')}, "optimiser.weight_decay": np.float32(0)}
        options = SMALL | {"seed": np.int64(7), "threads": 2, "attack": None}
        result = api.run(tmp_path / "base.toml", out=tmp_path / "run", settings=settings, quiet=True, **options)
    finally:
        torch.set_num_threads(threads)
    assert capfd.readouterr() == ("", "")
    assert result == api.load(tmp_path / "run")
    assert {name: node.state for name, node in result.nodes.items()} == {"0": "finished", "1": "finished"}
    assert [event["round"] for event in result.nodes["1"].rounds] == [1, 2, 3]
    assert result.metrics["loss"] == pytest.approx(np.mean([node.metrics["loss"] for node in result.nodes.values()]))
    assert "seed = 7" in (result.path / "config.toml").read_text()

    random_state, model = torch.get_rng_state(), result.model(1)
    assert torch.equal(random_state, torch.get_rng_state())
    assert isinstance(model[1], torch.nn.Identity) and not model.training
    assert torch.equal(model[0].weight, result.model(0)[0].weight)


def test_lists_tables_paths_and_text_reach_the_config_as_they_were_given(tmp_path):
    (tmp_path / "method.py").write_text(
        "from covey.methods.base import Method\n"
        "class Mine(Method):\n"
        "    name = 'mine'\n"
        "    note: str = ''\n    where: str = ''\n    sites: list[dict[str, float]] = []\n    many: list[int] = []\n"
    )
    own = {"note": '1 "a"\n\x7f\U0001f426', "where": tmp_path, "sites": [{"Site-A.x": 1.5}], "many": range(30_000)}
    options = SMALL | {"method": f"{tmp_path}/method.py:Mine", "rounds": 1}
    result = api.run(out=tmp_path / "run", settings={"mine": own, "toy.raises": {"x"}}, quiet=True, **options)
    tables = RunFolder(result.path).config().tables
    assert tables["mine"] == own | {"where": str(tmp_path), "many": [*range(30_000)]}
    assert tables["toy"]["raises"] == ["x"]


@pytest.mark.parametrize("kind", [list, tuple])
def test_hosts_may_be_a_list(tmp_path, kind):
    """The two are read as hosts, and their count is what is found wrong before any is called."""
    with pytest.raises(api.InputError, match=r"\b2\b") as raised:
        api.run(hosts=kind(["a=127.0.0.1", "b=127.0.0.1"]), nodes=3, out=tmp_path / "run", quiet=True)
    assert "[" not in str(raised.value)


def test_a_run_that_learned_nothing_raises_with_the_cause_and_can_still_be_loaded(tmp_path):
    with pytest.raises(api.CoveyError, match="every update was dropped"):
        api.run(out=tmp_path / "run", rounds=1, settings={"toy.poisoned": ["0", "1"]}, quiet=True, **SMALL)
    assert [warning["kind"] for warning in api.load(tmp_path / "run").warnings] == ["all-dropped"]


def test_bad_input_raises_with_the_commands_message(tmp_path):
    (tmp_path / "bad.toml").write_text("seed = 1\nrounds = 0\n")
    with pytest.raises(api.InputError, match=r"^\S*bad.toml:2: rounds: should be greater"):
        api.run(tmp_path / "bad.toml", out=tmp_path / "run", quiet=True)
    with pytest.raises(api.InputError, match=r"^round: unknown setting; did you mean rounds\?$"):
        api.run(round=3, out=tmp_path / "run", quiet=True)
    with pytest.raises(api.InputError, match="put code in a file"):
        api.run(model=torch.nn.Linear(1, 1), out=tmp_path / "run")
    with pytest.raises(api.InputError, match="is not a run folder"):
        api.load(tmp_path)


def test_a_failed_run_raises_with_the_reason(tmp_path):
    with pytest.raises(api.CoveyError, match="the trainer broke") as raised:
        api.run(out=tmp_path / "run", settings={"toy.raises": ["0", "1"]}, quiet=True, **SMALL)
    assert not isinstance(raised.value, api.InputError)


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_its_caller(workplace, blow):
    """The nodes are held in training, so nothing is printed and no broken pipe gives the caller's death away."""
    workplace.hold(0, 2)
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"from covey.api import run; run(out='run', **{SMALL})"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=workplace.folder, stdout=subprocess.PIPE) as caller:
        family = [psutil.Process(caller.pid)]
        try:
            next(line for line in caller.stdout if line.startswith(b"round 1/"))
            workplace.await_hold()
            family += family[0].children(recursive=True)
            caller.send_signal(blow)
            assert len(family) == 4
            wait_for(lambda: all(is_gone(process.pid) for process in family), "the caller and all its processes to end")
        finally:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    assert {node.state for node in api.load(workplace.run().path).nodes.values()} == {"stopped"}
