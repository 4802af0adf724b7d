"""The outer optimisers: hand-worked steps, what they leave alone, and how they go with modes and other parts."""

from dataclasses import replace

import pytest
import torch

from covey.methods.base import Outcome, Update
from covey.methods.common.tensors.weights import Kind
from covey.methods.composition.outer import STATE
from covey.methods.fedadam import Adam
from covey.methods.fedavg import FedAvg
from covey.methods.fedavgm import Momentum, Nesterov
from covey.methods.fedyogi import Yogi
from support.toys import same_models, toy

OUTERS = ["momentum", "nesterov", "adam", "yogi"]


def path_of(outer, changes, mode="leader"):
    """Return the point after each round, where the aggregate lies at these changes from the round's start."""
    site, points = toy("fedavg", task="Point", nodes=1, mode=mode).site("0"), []
    for change in changes:
        site.weights = site.start.clone()
        site.weights.tensors["theta"].add_(torch.tensor(change))
        outcome = outer.apply(site, Outcome(site.weights, {"0": 1.0}))
        site.start, site.carried = outcome.weights, outcome.carried
        points.append(outcome.weights.tensors["theta"].tolist())
    return points


ADAPTIVE = {"lr": 2, "beta1": 0.5, "beta2": 0.75, "tau": 1}


@pytest.mark.parametrize(
    ("outer", "expected"),
    [
        # m = (4, -2), then (3, 1)
        (Momentum(lr=2, beta=0.5), [[8, -4], [14, -2]]),
        # d + m / 2 = (6, -3), then (2.5, 2.5)
        (Nesterov(lr=2, beta=0.5), [[12, -6], [17, -1]]),
        # m = (2, -1) and v = (4, 1); then m = (1.5, 0.5) and v = (3.25, 1.75)
        (Adam(**ADAPTIVE), [[4 / 3, -1], [4 / 3 + 3 / (3.25**0.5 + 1), -1 + 1 / (1.75**0.5 + 1)]]),
        # the same, but then v = (4 - 1 / 4, 1 + 4 / 4)
        (Yogi(**ADAPTIVE), [[4 / 3, -1], [4 / 3 + 3 / (3.75**0.5 + 1), -1 + 1 / (2**0.5 + 1)]]),
    ],
    ids=OUTERS,
)
def test_two_hand_worked_steps(outer, expected):
    assert path_of(outer, [[4.0, -2.0], [1.0, 2.0]]) == [pytest.approx(point) for point in expected]


@pytest.mark.parametrize("kind", [Momentum, Nesterov])
def test_momentum_is_torchs_sgd_on_the_negative_change(kind):
    changes, point = torch.randn(6, 2, generator=torch.Generator().manual_seed(0)), torch.zeros(2)
    sgd = torch.optim.SGD([point], lr=0.7, momentum=0.9, nesterov=kind is Nesterov)
    for change in changes:
        point.grad = -change
        sgd.step()
    assert path_of(kind(lr=0.7, beta=0.9), changes.tolist())[-1] == pytest.approx(point.tolist(), abs=1e-5)


def test_with_stale_models_the_momentum_restarts_when_the_change_opposes_it():
    changes = [[4.0, 0.0], [1.0, 0.0], [-1.0, 0.0]]
    assert [x for x, _ in path_of(Momentum(beta=0.5), changes, "async")] == [4, 7, 6]
    assert [x for x, _ in path_of(Momentum(beta=0.5), changes, "gossip")] == [4, 7, 7.5]


@pytest.mark.parametrize(("method", "outer"), [("fedavgm", "momentum"), ("fedadam", "adam"), ("fedyogi", "yogi")])
def test_a_method_is_fedavg_with_its_outer_optimiser_and_a_full_graph_gives_the_leaders_model(method, outer):
    led = toy("fedavg", outer=outer, mode="leader", rounds=3).run()
    assert same_models(led, toy(method, mode="leader", rounds=3).step().restart().run())
    torch.testing.assert_close(toy(method, rounds=3).run().learners["1"].state_dict(), led.learners["1"].state_dict())


def test_only_trainable_tensors_are_stepped_with_float32_state_and_uploads_do_not_grow():
    plain, stepped = (toy(method, options={"bf16": True}, mode="leader").step() for method in ("fedavg", "fedyogi"))
    one, other = plain.site("0").weights, stepped.site("0").weights
    assert not torch.equal(one.vector(), other.vector())
    for kind in (Kind.STATISTIC, Kind.INTEGER):
        assert one.blocks(kind) and all(map(torch.equal, one.blocks(kind), other.blocks(kind)))
    state = stepped.site("1").carried[STATE]
    assert [(block.dtype, len(block)) for block in state["m"] + state["v"]] == [(torch.float32, len(one.vector()))] * 2
    assert (stepped.sent["1"].data, stepped.sent["1"].metadata) == (plain.sent["1"].data, plain.sent["1"].metadata)


@pytest.mark.parametrize("quorum", [1, 4], ids=["nothing counts", "short of the quorum"])
def test_a_round_in_which_nothing_counted_moves_neither_the_model_nor_the_state(quorum):
    federation = toy("fedadam", mode="leader", filter="krum", leader={"quorum": quorum}).step()
    site = federation.site("1")
    weights, state = site.weights.clone(), site.carried[STATE]
    federation.step(arriving="01" if quorum == 1 else "012")
    assert not federation.outcomes["1"].used and site.weights.buffer == weights.buffer
    torch.testing.assert_close(site.carried[STATE], state, rtol=0, atol=0)


def test_a_gossip_node_that_catches_up_takes_the_aggregate_and_keeps_its_state():
    federation = toy("fedyogi").step().restart()
    site = federation.site("0")
    state = site.carried[STATE]
    federation.step(training="123")
    mean = torch.stack([update.weights.vector() for update in federation.updates.values()]).mean(0)
    torch.testing.assert_close(site.weights.vector(), mean)
    torch.testing.assert_close(site.carried[STATE], state, rtol=0, atol=0)


def test_the_state_lies_beside_what_the_aggregator_carries(monkeypatch):
    def counting(self, site, updates, combine=FedAvg.combine):
        return replace(combine(self, site, updates), carried={"rounds": site.carried.get("rounds", 0) + 1})

    monkeypatch.setattr(FedAvg, "combine", counting)
    carried = toy("fedavg", outer="nesterov", mode="leader", rounds=3).run().site("2").carried
    assert carried.keys() == {"rounds", STATE} and carried["rounds"] == 3


def test_a_combine_whose_outcome_is_never_adopted_leaves_the_state_as_it_was():
    federation = toy("fedavgm", mode="leader").step()
    site = federation.site("0")
    before = site.carried[STATE]["m"][0].clone()
    federation.learners["0"].combine(2, iter([Update("1", federation.experiment.first, 10)]))
    assert torch.equal(site.carried[STATE]["m"][0], before)


@pytest.mark.parametrize("outer", ["momentum", "yogi"])
@pytest.mark.parametrize(
    ("method", "run"),
    [
        ("trust", {"options": {"skew": 0.5}}),
        ("trust", {"mode": "leader"}),
        ("fedavg", {"topology": "ring"}),
        ("fedavg", {"mode": "async", "compress": "int8"}),
        ("fedavg", {"mode": "leader", "compress": "topk:0.2"}),
        ("fedprox", {"aggregator": "median", "attack": "noise:0.25"}),
        ("scaffold", {}),
    ],
    ids=["trust", "led trust", "ring", "async int8", "topk", "median", "scaffold"],
)
def test_it_learns_with_other_parts_modes_and_compression(outer, method, run):
    federation = toy(method, outer=outer, rounds=8, epochs=1, **run).run()
    assert federation.mean() > 0.8 and not federation.drops


def test_under_top_k_the_optimiser_sees_each_change_once():
    exact, sparse = (toy("fedavgm", mode="leader", compress=how, rounds=12).run() for how in (None, "topk:0.05"))
    first = exact.experiment.first.vector()
    moved, expected = (federation.site("0").weights.vector() - first for federation in (sparse, exact))
    assert (moved - expected).norm() < 0.5 * expected.norm()
