import pytest
import torch

from covey.errors import InputError
from covey.methods.base import Update
from covey.methods.fedvsr.wavelet import wavelet_loss
from support.footage import video_federation
from support.toys import same_models, toy

SPREAD = (0.01, 0.02, 0.04, 0.08)


def combine(losses, round=1, steps=None, **settings):
    """Node k holds the point (k, 1) and 10 (k + 1) samples, in a run of 10 rounds."""
    federation = toy("fedvsr", {"wavelet_weight": 0} | settings, "Point", nodes=len(losses), rounds=10)
    updates = []
    for node, loss in enumerate(losses):
        weights = federation.experiment.first.clone()
        weights.tensors["theta"].copy_(torch.tensor([node, 1]))
        updates.append(
            Update(str(node), weights, 10 * (node + 1), {"steps": steps[node] if steps else 1, "loss": loss})
        )
    return federation.learners["0"].combine(round, iter(updates))


@pytest.mark.parametrize(
    ("losses", "round", "fade", "distance", "weights"),
    [
        ((0.020, 0.021, 0.022, 0.023), 1, False, 0.018422, [0.25] * 4),
        (SPREAD, 1, False, 0.254910, [0.311114, 0.253595, 0.224836, 0.210456]),
        (SPREAD, 5, True, 0.134395, [0.262484, 0.252322, 0.245137, 0.240057]),
        (SPREAD, 10, True, 0, [0.25] * 4),
        (SPREAD, 12, True, 0, [0.25] * 4),
        ((0, 0.02, 0.02, 0.02), 1, False, 0.707098, [0.768763, 0.077079, 0.077079, 0.077079]),
        ((0.5,), 1, True, 0, [1]),
    ],
)
def test_weights_follow_the_losses(losses, round, fade, distance, weights):
    outcome = combine(losses, round, fade=fade)
    assert list(outcome.used.values()) == pytest.approx(weights, abs=1e-5)
    assert outcome.judgements["0"]["hellinger"] == pytest.approx(distance, abs=1e-5)
    mean = sum(node * weight for node, weight in enumerate(weights))
    assert outcome.weights.tensors["theta"].tolist() == pytest.approx([mean, 1], abs=1e-5)


def test_a_negative_loss_or_no_step_drops_the_update():
    outcome = combine((-1, 0.02, 0.001, 0.02), steps=(1, 1, 0, 1))
    assert outcome.used == {"1": 0.5, "3": 0.5} and outcome.judgements["0"]["trust"] == 0
    nothing = combine((-1, -2))
    assert nothing.used == {} and nothing.weights.tensors["theta"].tolist() == [0, 0]


def test_without_loss_awareness_sizes_decide():
    assert list(combine(SPREAD, loss_aware=False).used.values()) == pytest.approx([0.1, 0.2, 0.3, 0.4])


def test_with_both_halves_off_it_is_fedavg(tmp_path):
    off = video_federation(tmp_path, "fedvsr", {"wavelet_weight": 0, "loss_aware": False}).run()
    assert same_models(off, video_federation(tmp_path, "fedavg").run())
    assert not same_models(off, video_federation(tmp_path, "fedvsr", {"loss_aware": False}).run())


def test_the_reported_loss_is_the_total(tmp_path):
    federation = video_federation(tmp_path, "fedvsr", {"wavelet_weight": 0.5}, {"crops": 2})
    site = federation.site("0")
    site.round = 1
    ((inputs, targets),) = site.task.batches(site.data.train, 2, site.generator("batches"))
    with torch.no_grad():
        outputs = site.model(inputs)
    total = site.task.loss(outputs, targets) + 0.5 * wavelet_loss(outputs, targets)
    assert federation.step().updates["0"].notes == pytest.approx({"steps": 1, "loss": float(total)})


def test_clients_keep_nothing_between_rounds_on_any_task():
    site = toy("fedvsr", {"wavelet_weight": 0}, optimiser={"name": "adam"}).step().step().site("1")
    assert {int(state["step"]) for state in site.optimiser.state.values()} == {2 * 4}  # one round's epochs and batches
    assert not site.memory and not site.carried


def test_gossip_on_a_full_graph_gives_the_leaders_result(tmp_path):
    assert same_models(*(video_federation(tmp_path, "fedvsr", mode=mode).run() for mode in ("leader", "gossip")))


@pytest.mark.parametrize(("settings", "words"), [({}, "needs video"), ({"wavelet": "morl"}, "discrete wavelet")])
def test_what_it_cannot_serve_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        toy("fedvsr", settings)
