"""Real daemons that share one GPU. Skipped where there is none."""

import pytest
import torch
from safetensors.torch import load

from support.processes import TOY

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no CUDA device")

ON_THE_GPU = "--device cuda"


@pytest.mark.parametrize("method", ["trust", "fedavg"])
def test_a_hubs_peak_of_gpu_memory_is_that_of_a_leaf(workplace, method):
    floats = 5_000_000
    options = f"--method {method} --nodes 7 --topology star --rounds 3 --set toy.ballast={floats}"
    workplace(f"run {ON_THE_GPU} {options} --out run --task", f"{TOY}:Gauged")
    assert max(len(event["used"]) for event in workplace.events(0)) >= 5
    hub, *leaves = (workplace.events(node)[-1]["metrics"]["gpu_bytes"] for node in range(7))
    assert min(leaves) >= 4 * floats
    assert hub - max(leaves) < 4 * floats / 2


@pytest.mark.parametrize(("method", "mode"), [("trust", "gossip"), ("fedavg", "gossip"), ("fedavg", "leader")])
def test_a_run_learns_and_after_a_stop_resumes_to_the_same_models(workplace, method, mode):
    options = f"{ON_THE_GPU} --method {method} --mode {mode} --set optimiser.momentum=0.9"
    workplace.toy(options, out="straight").wait()
    workplace.hold(1, 3)
    launcher = workplace.toy(options)
    workplace.stop_at_hold(launcher)
    workplace("resume run")
    assert [event["round"] for event in workplace.events(1)] == [1, 2, 3, 4, 5, 6]
    assert workplace.summary()["metrics"]["accuracy"] > 0.6
    for name, stored in workplace.models().items():
        torch.testing.assert_close(load(stored), load(workplace.models("straight")[name]), atol=1e-4, rtol=1e-4)
