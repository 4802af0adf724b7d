"""Error feedback, in a federation without daemons."""

import pytest
import torch

from covey.methods.base import Method, OuterOptimiser
from covey.node.learning.compression.error_feedback import RESIDUAL
from covey.tasks.common.plugins import built_in_classes
from support.federation import Federation
from support.processes import TOY

METHODS = built_in_classes(Method)
OWN_SETTINGS = {"fedarks": {"rk": False}, "fedvsr": {"wavelet_weight": 0}}


def federation(compress, mode, method="fedavg", model="plain", **settings):
    tables = {"toy": {"model": model}, method: OWN_SETTINGS.get(method, {})}
    settings = {"nodes": 4, "epochs": 1, "rounds": 4} | settings
    return Federation(task=f"{TOY}:Gated", method=method, mode=mode, compress=compress, tables=tables, **settings)


def push(group, pushes, rounds):
    """In place of training, each node adds its row of `pushes` to a matrix. Returns how far each node's has moved."""
    first = group.experiment.first.tensors["0.weight"]
    for learner, step in zip(group.learners.values(), pushes, strict=True):

        def train(round, train=learner.train, step=step):
            update = train(round)
            update.weights.tensors["0.weight"].add_(step)
            return update

        learner.train = train
    for _ in range(rounds):
        group.step()
    return torch.stack([group.site(name).weights.tensors["0.weight"] - first for name in group.names])


@pytest.fixture
def pushes():
    return torch.randn(4, 16, 8, generator=torch.Generator().manual_seed(0)) + 1


def test_steps_too_small_for_bfloat16_add_up_under_a_leader(pushes):
    group, exact = (federation(how, "leader", epochs=0) for how in ("bf16", None))
    moved, expected = push(group, 1e-4 * pushes, 40)[0], push(exact, 1e-4 * pushes, 40)[0]
    assert (moved - expected).norm() < 0.5 * expected.norm()  # the outcome's own rounding is not made up for


@pytest.mark.parametrize(("compress", "rounding"), [("int8", 0.005), ("topk:0.1", 0.03)])
def test_under_a_leader_all_progress_but_the_outcomes_rounding_arrives_or_is_in_the_residual(
    compress, rounding, pushes
):
    group, exact = (federation(how, "leader", epochs=0) for how in (compress, None))
    moved, expected = push(group, 0.01 * pushes, 40)[0], push(exact, 0.01 * pushes, 40)[0]
    shares = group.outcomes["0"].used
    residual = sum(
        shares[name] * group.learners[name].compressor.memory[RESIDUAL].tensors["0.weight"] for name in shares
    )
    assert (moved - expected).norm() < 0.2 * expected.norm()
    assert (moved + residual - expected).norm() < rounding * expected.norm()


@pytest.mark.parametrize("topology", ["full", "ring"])
@pytest.mark.parametrize("compress", ["int8", "topk:0.1"])
def test_gossip_keeps_the_nodes_together_and_moving_though_they_pull_apart(compress, topology, pushes):
    group, exact = (federation(how, "gossip", epochs=0, topology=topology) for how in (compress, None))
    moved, expected = push(group, 0.01 * pushes, 80), push(exact, 0.01 * pushes, 80)
    assert (moved - expected).norm() < (0.001 if compress == "int8" else 0.5) * expected.norm()


def test_an_update_that_did_not_count_leaves_the_residual_as_it_was():
    group = federation("topk:0.1", "leader").step()
    learner = group.learners["1"]
    residual, base = learner.compressor.memory[RESIDUAL], learner.site.start
    learner.compressor.send(learner.train(2).weights, base)
    learner.compressor.settle(base, counted=False)
    assert learner.compressor.memory == {RESIDUAL: residual}


def test_a_node_that_has_caught_up_renews_its_public_copy_at_once():
    group = federation("topk:0.1", "gossip").step().step(training="123")
    first = group.experiment.first
    for name, is_whole in (("0", True), ("1", False)):
        learner = group.learners[name]
        assert (
            learner.compressor.send(
                learner.train(3).weights, group.updates[name].weights if name in group.updates else first
            )[1]
            is None
        ) == is_whole


@pytest.mark.parametrize("mode", ["gossip", "leader"])
@pytest.mark.parametrize("compress", ["bf16", "int8", "topk:0.1"])
def test_nan_updates_are_dropped_and_spoil_nobody(mode, compress):
    group = federation(compress, mode, model="norm", attack="nan:0.25").run()
    for name in group.honest:
        assert set(group.outcomes[name].used) == set(group.honest)
        assert group.site(name).weights.fault() is None


CASES = [
    (name, mode, compress)
    for name, kind in METHODS.items()
    for mode in kind.modes
    for compress in ("int8", "topk:0.2")
    if mode == "leader" or (mode == "gossip" and (compress == "int8" or not issubclass(kind, OuterOptimiser)))
]


@pytest.mark.parametrize(("name", "mode", "compress"), CASES)
def test_every_method_goes_much_the_same_way_as_without_compression(name, mode, compress):
    group, exact = (federation(how, mode, name, nodes=5).run() for how in (compress, None))
    first = group.experiment.first.vector()
    moved, expected = (each.site("0").weights.vector() - first for each in (group, exact))
    assert group.site("0").weights.fault() is None
    if name != "dpsgd" and len(first):  # its noise is never the same twice
        assert torch.cosine_similarity(moved, expected, 0) > (0.95 if compress == "int8" else 0.6)
