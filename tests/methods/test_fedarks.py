import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from covey.errors import InputError
from covey.methods.base import Update
from covey.methods.common.tensors.weights import Layout
from covey.methods.fedarks import FedArks
from covey.methods.fedarks.parts import PartBranch, pool
from covey.methods.fedarks.selection import select
from support.crowds import SMALL, TINY, pose, sites
from support.federation import Federation

LAYOUT = Layout(nn.Linear(3, 1, bias=False))


def one_hot(place):
    weights = LAYOUT.empty()
    weights.tensors["weight"].copy_(torch.eye(4)[place, :3])
    return weights


def selected(own, latest, previous=None):
    site = SimpleNamespace(start=one_hot(3), members="012", carried={"weights": previous} if previous else {})
    notes = ({"change": d, "global_change": g} for d, g in zip(own, latest, strict=True))
    return select(site, (Update(str(k), one_hot(k), 10 + k, each) for k, each in enumerate(notes)), 0.5)


@pytest.mark.parametrize(
    ("own", "latest", "previous", "expected"),
    [
        ((1, 2, 0.25), (1, 1, 1), None, (0.452381, 0.309524, 0.238095)),
        ((1, 2, 0), (1, 1, 1), None, (0.6, 0.4, 0)),
        ((1, 2, 0.25), (1, 0, 1), None, (1 / 3, 1 / 3, 1 / 3)),
        ((3, 6, 9), (1, 2, 3), {"0": 0.5, "1": 0.5, "2": 0}, (5 / 12, 5 / 12, 1 / 6)),
        ((0, 5, 0), (1, 1, 1), {"0": 1, "1": 0, "2": 0}, (0, 1, 0)),
        ((1, 1e300, -4), (1, 1e-5, 1), None, (0.8, 0.2, 0)),
    ],
    ids=["worked", "one idle", "no global change", "equal ratios", "alone", "absurd"],
)
def test_knowledge_selection_weighs_as_worked_by_hand(own, latest, previous, expected):
    outcome = selected(own, latest, previous)
    assert outcome.weights.tensors["weight"][0].tolist() == pytest.approx(expected, abs=1e-6)
    assert [outcome.used.get(name, 0) for name in "012"] == pytest.approx(expected, abs=1e-6)
    assert list(outcome.carried["weights"].values()) == pytest.approx(expected, abs=1e-6)


def test_if_all_are_idle_the_model_and_the_weights_stay():
    outcome = selected((0, 1e-7, 0), (1, 1, 1), previous := {"0": 0.7, "1": 0.2, "2": 0.1})
    assert not outcome.used and outcome.carried == {"weights": previous}
    assert not outcome.weights.tensors["weight"].any() and "idle" in outcome.judgements["1"]["reason"]


def test_a_map_is_pooled_over_just_each_region():
    maps = torch.randn(2, 5, 16, 8, generator=torch.Generator().manual_seed(0))
    pooled = pool(maps, torch.tensor([[0, 0, 0.5, 0.25], [0.5, 0.5, 1, 0.75]]).expand(2, 2, 4))
    torch.testing.assert_close(pooled, torch.stack([maps[..., :4, :4], maps[..., 8:12, 4:]], 1).mean((3, 4)))


def test_a_hidden_part_adds_nothing_to_the_part_feature():
    branch = PartBranch(SimpleNamespace(width=6, map_width=5), people=2, margin=0.5)
    regions = torch.tensor([[0, 0, 0, 0], [0, 0.25, 1, 0.5], [0, 0.5, 1, 1]]).expand(4, 3, 4)
    branch(torch.randn(4, 5, 16, 8), regions)[0].sum().backward()
    assert [bool(slope.any()) for slope in branch.projections.grad] == [False, True, True]


def test_a_backbone_that_gives_only_a_vector_gets_a_private_encoder(tmp_path):
    (tmp_path / "flat.py").write_text(
        "from torch import nn\nnet = lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 16, 8))"
    )
    run = federation(tmp_path, model=f"{tmp_path}/flat.py:net")
    before = run.site("0").private["parts"].encoder[0].weight.clone()
    assert not torch.equal(run.step().site("0").private["parts"].encoder[0].weight, before)


def federation(tmp_path, method="fedarks", rounds=3, model=TINY, **own):
    tables = {"reid": SMALL, method: own}
    data = sites(tmp_path, "012")
    return Federation(
        task="reid", method=method, model=model, data=data, nodes=3, rounds=rounds, batch_size=8, tables=tables
    )


def state(run):
    return run.learners["0"].state_dict()


def test_with_both_halves_off_it_is_fedpav_and_each_half_changes_the_result(tmp_path):
    plain = state(federation(tmp_path, "fedpav").run())
    torch.testing.assert_close(state(federation(tmp_path, rk=False, ks=False).run()), plain, rtol=0, atol=0)
    for half in ("rk", "ks"):
        halved = state(federation(tmp_path, **{half: False}).run())
        assert not torch.equal(halved["backbone.0.weight"], plain["backbone.0.weight"])


def test_the_reported_changes_are_those_of_the_features(tmp_path):
    run = federation(tmp_path, probe=4096)
    site = run.site("1")
    images = site.data.train.pixels(torch.arange(len(site.data.train)))
    versions = [site.start, run.step().site("1").start, run.step().updates["1"].weights]
    with torch.no_grad():
        oldest, before, own = (nn.functional.normalize(site.model_with(weights)(images)) for weights in versions)
    notes = run.updates["1"].notes
    assert notes["change"] == pytest.approx(float((own - before).norm()) / len(images) ** 0.5, rel=1e-4)
    assert notes["global_change"] == pytest.approx(float((before - oldest).norm()) / len(images) ** 0.5, rel=1e-4)


def test_a_node_that_sat_out_a_round_still_knows_the_latest_global_change(tmp_path):
    run = federation(tmp_path).step(["0", "1"]).step()
    assert run.updates["2"].notes["global_change"] > 0 and len(set(run.outcomes["0"].used.values())) == 3


@pytest.mark.parametrize("shown", [0, 1, 9])
def test_training_stands_images_with_no_visible_part(tmp_path, shown):
    sites(tmp_path, "012")
    for number, file in enumerate(sorted(tmp_path.glob("sites/0/*.png"))):
        found = [{"keypoints": pose(hidden=range(5))}] * (number < shown)
        file.with_name(f"{file.name}.predictions.json").write_text(json.dumps(found))
    run = federation(tmp_path).run()
    assert run.outcomes["0"].used["0"] > 0
    assert all(tensor.isfinite().all() for tensor in run.site("0").private.state_dict().values())


@pytest.mark.parametrize("method", ["fedarks", "fedpav", "fedprox", "local", "trust"])
def test_each_method_trains_a_classifier_of_the_nodes_own_size_and_restores_it(tmp_path, method):
    straight, restarted = federation(tmp_path, method).run(), federation(tmp_path, method).step().restart().run()
    heads = [straight.site(name).private["head"].classifier.weight for name in "012"]
    assert len({len(head) for head in heads}) == 3
    assert not torch.equal(heads[0], federation(tmp_path, method).site("0").private["head"].classifier.weight)
    assert all(parameter.grad is None for parameter in straight.site("0").private.parameters())
    torch.testing.assert_close(state(restarted), state(straight), rtol=0, atol=0)


def test_a_round_in_which_a_node_diverged_is_a_gap_in_its_chart():
    events = [
        {"round": round, "used": {}, "training": {"change": change, "global_change": 2.0, "cosine": change}}
        for round, change in enumerate([1.0, None], 2)
    ]
    (panel,) = FedArks().panels(SimpleNamespace(rounds={"0": events}))
    assert panel.figures[1].series == {"0": {2: 0.5, 3: None}}


def test_the_part_branch_is_refused_for_another_task():
    with pytest.raises(InputError, match=r"use --task reid, or fedarks\.rk=false"):
        Federation(method="fedarks", nodes=2)
