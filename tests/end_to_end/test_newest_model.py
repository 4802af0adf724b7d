"""The model that a stopped, crashed or damaged run leaves."""

import os
import signal

import pytest
import torch
from safetensors.torch import load, save_file

from covey import api
from covey.errors import InputError
from covey.evaluation.trained import Trained
from covey.node.storage.saved_models import stated_round
from support.processes import is_gone, wait_for

PRIVATE = "--nodes 2 --set fedavg.keep_local=running_"


def stop_in_round_four(workplace, command, training):
    workplace.hold(1, training)
    launcher = command()
    for name in "01":
        workplace.until(name, lambda event: event["round"] == 3)
    workplace.stop_at_hold(launcher)


def test_a_resumed_and_stopped_run_has_its_last_rounds_model_with_that_rounds_private_tensors(workplace):
    workplace.toy(f"{PRIVATE} --rounds 3", out="straight").wait()
    workplace.toy(f"{PRIVATE} --rounds 1").wait()
    stop_in_round_four(workplace, lambda: workplace.start("resume run --rounds 9"), training=3)
    assert workplace.models() == workplace.models("straight")
    result = api.load(workplace.run().path)
    assert result.model_round() == result.nodes["1"].model_round == 3
    torch.testing.assert_close(dict(result.model(1).state_dict()), load(workplace.models()["1"]), rtol=0, atol=0)


def test_a_killed_run_has_its_newest_model_though_no_checkpoint_was_due(workplace):
    workplace.toy("--nodes 2 --rounds 1 --set checkpoint.every=1000").wait()
    workplace.hold(1, 3)
    launcher = workplace.start("resume run --rounds 9")
    files = [workplace.run().node(name).model for name in "01"]
    workplace.wait_for(lambda: [*map(stated_round, files)] == [3, 3], "models of round 3")
    pids = [launcher.pid, *map(workplace.pid, "01")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    wait_for(lambda: all(map(is_gone, pids)))
    assert Trained.load(workplace.run()).round == 3


@pytest.mark.parametrize("mode", ["gossip", "leader"])
def test_a_lost_or_damaged_model_file_is_taken_from_the_checkpoint_and_made_again(workplace, mode):
    workplace.toy(f"{PRIVATE} --rounds 2 --mode {mode}").wait()
    models, run = workplace.models(), workplace.run()
    run.node("0").model.unlink()
    run.node("1").model.write_bytes(models["1"][:-9])
    for name in "01":
        trained = Trained.load(run, name)
        assert trained.round == 2
        torch.testing.assert_close(dict(trained.model.state_dict()), load(models[name]), rtol=0, atol=0)
    workplace("resume run")
    assert workplace.models() == models


def test_a_model_file_that_states_no_round_gives_way_to_a_newer_checkpoint_or_node(workplace):
    workplace.toy("--nodes 2 --rounds 1").wait()
    run = workplace.run()
    old = load(workplace.models()["0"])
    stop_in_round_four(workplace, lambda: workplace.start("resume run --rounds 9"), training=3)
    newest = load(workplace.models()["0"])
    save_file(old, run.node("0").model, {"covey": '{"format": 1, "encoding": {}}'})
    trained = Trained.load(run)
    assert (trained.node, trained.round) == ("0", 3)
    torch.testing.assert_close(dict(trained.model.state_dict()), newest, rtol=0, atol=0)

    for path in run.node("0").path.glob("checkpoint-*"):
        path.unlink()
    assert (Trained.load(run).node, Trained.load(run, "0").round) == ("1", 1)
    run.node("0").model.unlink()
    with pytest.raises(InputError, match="has no model, nor a checkpoint"):
        Trained.load(run, "0")
