import copy
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import networkx
import psutil
import pytest
import torch
from safetensors.torch import load, load_file

from covey.node.config.schema import Config
from covey.node.learning.preparation import prepare
from covey.seeds import derive_seed
from support.clusters import init
from support.gated_task import Oddities
from support.processes import TOY, is_gone, wait_for
from support.wiretap import everything_sent, tap


def reference(graph, rounds):
    """Gossip with Metropolis-Hastings weights in plain torch, sharing only the data and the first model."""
    names = sorted(graph)
    experiment = prepare(Config(task=f"{TOY}:Gated", tables={"toy": {"model": "steady"}}), names, names)
    models = {name: copy.deepcopy(experiment.model).train() for name in names}
    for round in range(1, rounds + 1):
        for name, model in models.items():
            inputs, targets = experiment.data[name].train.tensors
            optimiser = torch.optim.SGD(model.parameters(), 0.1)
            generator = torch.Generator().manual_seed(derive_seed(0, name, round, "batches"))
            for rows in torch.randperm(len(targets), generator=generator).split(32):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs[rows]), targets[rows]).backward()
                optimiser.step()
        states = {name: copy.deepcopy(model.state_dict()) for name, model in models.items()}
        for name, model in models.items():
            weights = {peer: 1 / (1 + max(graph.degree[name], graph.degree[peer])) for peer in graph[name]}
            weights[name] = 1 - sum(weights.values())
            weights = {peer: weight * len(experiment.data[peer].train) for peer, weight in weights.items()}
            for key, tensor in model.state_dict().items():
                if tensor.is_floating_point():
                    tensor.copy_(sum(states[peer][key] * w for peer, w in weights.items()) / sum(weights.values()))
                else:
                    tensor.copy_(max(states[peer][key] for peer in weights))
    return {name: model.state_dict() for name, model in models.items()}


@pytest.mark.parametrize(
    ("edges", "options"),
    [("a b,b c,c a,c d", ""), ("a b,b c,c a,c d", "--transport tcp"), ("a b,b c,c a", "--mode leader")],
)
def test_daemons_agree_with_a_one_process_reference(workplace, edges, options):
    (workplace.folder / "graph.txt").write_text(edges.replace(",", "\n"))
    graph = networkx.parse_edgelist(edges.split(","))
    workplace.toy(f"--nodes {len(graph)} --topology graph.txt --set toy.model=steady {options}").wait()
    for name, expected in reference(graph, rounds=6).items():
        torch.testing.assert_close(load(workplace.models()[name]), dict(expected), atol=1e-4, rtol=1e-4)


def test_one_seed_gives_identical_files_whatever_the_delays_and_hash_seed(workplace):
    def run(out, seed):
        options = f"--nodes 4 --topology ring --rounds 4 --set toy.seconds=0.03 --out {out} --task {TOY}:Gated"
        command = [sys.executable, "-m", "covey.launch", "run", *options.split()]
        return subprocess.Popen(command, cwd=workplace.folder, env=os.environ | {"PYTHONHASHSEED": seed})

    assert [process.wait() for process in (run("one", "1"), run("two", "2"))] == [0, 0]
    assert workplace.models("one") == workplace.models("two")


def test_the_run_folder_holds_what_scripts_rely_on(workplace):
    command = workplace.toy("--set toy.ballast=100000").wait()
    summary, events = workplace.summary(), workplace.events(1)
    assert [event["round"] for event in events] == [1, 2, 3, 4, 5, 6]
    assert events[-1]["leader"] is None
    assert events[-1]["used"] == pytest.approx({"0": 42 / 147, "1": 49 / 147, "2": 56 / 147})
    assert summary["nodes"]["1"]["metrics"] == events[-1]["metrics"]
    accuracies = [node["metrics"]["accuracy"] for node in summary["nodes"].values()]
    assert summary["metrics"]["accuracy"] == pytest.approx(sum(accuracies) / 3)
    assert summary["metrics"]["accuracy"] > 0.6
    assert summary["warnings"] == []
    assert [summary["nodes"]["1"][key] for key in ("model_round", "rounds_alone", "missed_rounds")] == [6, 0, 0]
    model_size = sum(tensor.nbytes for tensor in load(workplace.models()["1"]).values())
    assert [event["bytes_sent"] for event in events] == pytest.approx([2 * model_size] * 6, rel=0.02)
    assert "round 6/6  accuracy" in command.out
    assert "\x1b" not in command.out
    assert workplace.run().config().tables["fedavg"]["by_size"] is True
    assert all(is_gone(int(path.read_text())) for path in workplace.folder.glob("run/nodes/*/pid"))


def test_the_stored_config_repeats_the_run(workplace):
    workplace.toy("--set optimiser.name=adamw --set optimiser.schedule=cosine --lr 0.01").wait()
    workplace("run run/config.toml --out again")
    assert workplace.models("again") == workplace.models()


@pytest.mark.parametrize("options", ["", "--mode leader --transport tcp"])
def test_any_state_dict_crosses_intact_and_loads_strictly(workplace, options):
    workplace.toy(f"--set toy.model=odd {options}").wait()
    torch.manual_seed(derive_seed(0, "model"))
    first, model = Oddities().state_dict(), Oddities()
    state = load_file(workplace.run().node("2").model)
    model.load_state_dict(state, strict=True)
    assert {key: (t.dtype, t.shape) for key, t in state.items()} == {
        key: (t.dtype, t.shape) for key, t in first.items()
    }
    for untrained in ("frozen", "mask", "large", "half_precision", "double_precision", "waves", "transposed"):
        assert torch.equal(state[untrained], first[untrained])
    assert torch.equal(state["first.weight"], state["twin.weight"])
    assert state["calls"] == state["norm.num_batches_tracked"] == 12
    assert len(set(workplace.models().values())) == 1


def test_a_non_finite_update_is_dropped_with_its_sender_and_the_run_goes_on(workplace):
    command = workplace.toy('--set toy.poisoned=["1"]').wait()
    assert {event["sender"] for event in workplace.events(0, "dropped")} == {"1"}
    assert all(set(event["used"]) == {"0", "2"} for node in "012" for event in workplace.events(node))
    assert "updates from '1' were dropped" in command.out


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_when_every_update_is_refused_the_run_fails_and_the_previous_model_is_kept(workplace, mode):
    command = workplace.toy(f'--mode {mode} --rounds 2 --set toy.poisoned=["0","1","2"]').wait(1)
    assert "learned nothing: every update was dropped" in command.err
    assert "finished" not in command.out and "covey resume" not in command.out + command.err
    assert "every update was dropped" in workplace("resume run", status=1).err
    first = prepare(Config(task=f"{TOY}:Gated"), ["0"], ["0"]).model.state_dict()
    for stored in workplace.models().values():
        torch.testing.assert_close(load(stored), dict(first), rtol=0, atol=0)


def test_a_node_started_by_hand_fails_when_its_run_learned_nothing(workplace):
    init(workplace, 2, '--rounds 2 --set toy.poisoned=["0","1"]')
    for node in [workplace.start(f"node run --name {name}") for name in "01"]:
        assert "every update was dropped" in node.wait(1).err


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_neither_the_name_nor_the_values_of_a_private_tensor_are_sent(workplace, mode):
    init(workplace, 3, f"--method {TOY}:Tattler --mode {mode} --rounds 2")
    workplace("pack run --name 2")
    # Tensors are named only to a peer whose model differs, so one's does.
    task = workplace.run("run/sites/2").code / "task/gated_task.py"
    task.write_text(task.read_text().replace("16", "12"))
    workplace.start("node run/sites/2", first=tap)
    for node in [workplace.start(f"node run --name {name}", first=tap) for name in "01"]:
        node.wait()
    sent = everything_sent(workplace.folder)
    assert b"tensor 0.weight" in sent and b"4.weight" not in sent
    for state in map(load, workplace.models().values()):
        assert state["4.weight"].numpy().tobytes()[:8] not in sent
        assert mode == "gossip" or state["0.weight"].numpy().tobytes() in sent


@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
def test_one_crash_shows_its_traceback_once_and_the_others_finish(workplace, mode):
    command = workplace.toy(f'--mode {mode} --set toy.raises=["1"]').wait(3)
    assert command.err.count("RuntimeError: the trainer broke") == 1
    assert "gated_task.py" in command.err
    assert [node["state"] for node in workplace.summary()["nodes"].values()] == ["finished", "failed", "finished"]


def test_when_every_trainer_raises_the_run_fails_with_one_traceback(workplace):
    command = workplace.toy('--set toy.raises=["0","1","2"]').wait(1)
    assert command.err.count("RuntimeError: the trainer broke") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_daemon_outlives_the_launcher_and_the_run_resumes_on_its_ports(workplace, number):
    workplace.hold(1, 3)
    launcher = workplace.toy("--transport tcp")
    workplace.await_hold()
    pids = [workplace.pid(node) for node in "012"]
    os.kill(launcher.pid, number)
    launcher.wait(-signal.SIGKILL if number == signal.SIGKILL else 130)
    wait_for(lambda: all(map(is_gone, pids)), "the daemons to exit")
    assert [workplace.events(node, "exit")[-1]["state"] for node in "012"] == ["stopped"] * 3
    workplace.release()
    workplace("resume run")
    assert [event["round"] for event in workplace.events(1)] == [1, 2, 3, 4, 5, 6]


def test_sockets_lie_in_a_private_folder_that_is_removed(workplace):
    workplace.hold(1, 2)
    launcher = workplace.toy(out="deep" * 40)
    workplace.await_hold()
    connections = psutil.Process(workplace.pid(1, "deep" * 40)).net_connections("unix")
    (folder,) = {Path(connection.laddr).parent for connection in connections if connection.laddr}
    assert folder.stat().st_mode & 0o777 == 0o700
    workplace.release()
    launcher.wait()
    assert not folder.exists()


def test_names_stay_text_in_paths_and_on_a_terminal(workplace):
    names = ["../up", "[bold]x\x1b[31m", ".", "a b"]
    graph = {"nodes": [{"id": name} for name in names], "edges": [{"source": names[0], "target": n} for n in names[1:]]}
    (workplace.folder / "graph.json").write_text(json.dumps(graph))
    screen, terminal = pty.openpty()
    options = ["--topology", "graph.json", "--rounds", "2", "--out", "run", "--task", f"{TOY}:Gated"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "140"}
    command = [sys.executable, "-m", "covey.launch", "run", *options]
    with subprocess.Popen(command, cwd=workplace.folder, stdout=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                shown += os.read(screen, 65536)
    assert process.returncode == 0
    assert "[bold]x\\x1b[31m" in shown.decode()
    assert "━" in shown.decode()
    assert set(workplace.summary()["nodes"]) == set(names)
    assert len(workplace.models()) == 4


@pytest.mark.parametrize("mode", ["gossip", "async", "leader"])
def test_a_single_node_runs(workplace, mode):
    workplace.toy(f"--nodes 1 --mode {mode}").wait()
    assert workplace.events(0)[-1]["used"] == {"0": 1.0}
    assert workplace.summary()["nodes"]["0"]["rounds_alone"] == 6 and not workplace.summary()["warnings"]


def test_an_existing_folder_is_never_overwritten(workplace):
    (workplace.folder / "run").mkdir()
    (workplace.folder / "run" / "notes.txt").write_text("mine")
    assert "already exists" in workplace.toy().wait(2).err
    assert [path.name for path in (workplace.folder / "run").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (
            "\n[murmura]\nself_wieght = 0.5",
            "",
            "run.toml:3: murmura.self_wieght: unknown setting; did you mean self_weight?",
        ),
        ("[netwrok]\ntimeout = 3", "", "run.toml:1: netwrok: unknown setting; did you mean network?"),
        ("", "--method scaffold --mode gossip", "scaffold cannot run in gossip mode; use leader"),
        ("", "--method fedavgg", "unknown method 'fedavgg'; use one of"),
        ("", "--topology split.txt", "split.txt"),
        ("", "--data missing.npz", "missing.npz"),
        ("", "--data ~no-such-user/data.npz", "no such user"),
        ("", f"--batch-size 1 --task {TOY}:Gated", "should be at least 2, as the model has BatchNorm"),
        ("", "--mode async --set gossip.redraw_every=1", "use --mode gossip"),
        ("", "--device cuda:99", "use --device cpu"),
        ("[leader]\nvoters = [3, 77]", "", "run.toml:2: leader.voters: '77' is no node"),
    ],
)
def test_bad_input_stops_the_run_before_anything_is_made(workplace, config, options, message):
    (workplace.folder / "run.toml").write_text(config)
    (workplace.folder / "split.txt").write_text("a b\nc d\n")
    error = workplace(f"run run.toml --out run {options}", status=2).err
    assert message in error
    assert error.count("\n") == 1
    assert not (workplace.folder / "run").exists()


def test_commands_that_do_not_train_do_not_import_torch(workplace):
    workplace.toy("--rounds 1").wait()
    for arguments in ("--help", "status run", "topology show ring", "stop run"):
        command = [sys.executable, "-X", "importtime", "-m", "covey.launch", *arguments.split()]
        imports = subprocess.run(command, cwd=workplace.folder, capture_output=True, text=True, check=True).stderr
        assert "click" in imports
        assert "torch" not in imports
