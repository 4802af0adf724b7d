import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from covey.errors import InputError
from covey.methods.base import Update
from covey.methods.finp.penalties import jacobian_norms, traced
from covey.methods.finp.ranks import equidistant_weights, relative_ranks
from covey.tasks.base import Parts
from support.federation import Federation
from support.toys import Blobs, same_models, toy

PAPER = {"rank": "two-sided", "discount": 1, "balance": False, "drift": 0, "average": False}


def combined(curvatures, settings=PAPER, order=1):
    """Each node's rank and weight."""
    federation = toy("finp", settings, "Point", nodes=len(curvatures))
    updates = [
        Update(name, federation.experiment.first, 10 + 20 * int(name), {"eigenvalue": eigenvalue, "trace": trace})
        for name, (eigenvalue, trace) in zip(federation.names, curvatures, strict=True)
    ]
    outcome = federation.learners["0"].combine(1, iter(updates[::order]))
    assert not outcome.carried and not outcome.judgements
    ranks = [outcome.feedback[name]["rank"] for name in federation.names]
    return ranks, [outcome.used.get(name, 0) for name in federation.names]


@pytest.mark.parametrize("order", [1, -1])
def test_the_rank_test_vector_in_any_order(order):
    ranks, weights = combined([(1, 10), (2, 20), (3, 40), (10, 50)], order=order)
    assert ranks == pytest.approx([0.75, 0.583333, 0.583333, 1], abs=1e-5)
    assert weights == pytest.approx([0.230769, 0.384615, 0.384615, 0], abs=1e-5)


def test_only_the_papers_rank_punishes_the_flattest_node():
    curvatures = [(value, 10 * value) for value in (1, 9, 10, 11)]
    ranks, weights = combined(curvatures)
    assert ranks == pytest.approx([1, 0.407407, 0.407407, 0.481481], abs=1e-5) and weights[0] == 0
    ranks, weights = combined(curvatures, {})
    assert ranks == pytest.approx([0, 8 / 13, 10 / 13, 1]) and weights[3] == pytest.approx(0.7 * weights[0])


@pytest.mark.parametrize(
    ("curvatures", "rank"), [([(3, 4)], 0), ([(1, 2), (3, 4)], 1), ([(3, 4)] * 3, 0), ([(1, 1), (2, 2)] * 2, 1)]
)
def test_equal_ranks_give_equal_weights(curvatures, rank):
    ranks, weights = combined(curvatures)
    assert set(ranks) == {rank} and weights == pytest.approx([1 / len(curvatures)] * len(curvatures))


def test_absurd_reports_still_give_ranks_from_0_to_1():
    ranks = relative_ranks({"a": [1e308, 1], "b": [-1e308, 2], "c": [0, 1e308]}, one_sided=False)
    assert all(0 <= rank <= 1 for rank in ranks.values())


def test_the_pca_test_vector():
    models = list(torch.tensor([[0.0, 0.0], [4.0, 0.0], [1.0, 3.0]]))
    assert equidistant_weights(models) == pytest.approx([1 / 4, 5 / 12, 1 / 3], abs=1e-5)
    assert equidistant_weights(models[:1] * 2) == [0.5, 0.5]
    obtuse = equidistant_weights(list(torch.tensor([[0.0, 0.0], [4.0, 0.0], [2.0, 0.5]])))
    assert obtuse == pytest.approx([0.5, 0.5, 0], abs=1e-5)


def test_the_client_part_combines_by_size_and_still_ranks():
    ranks, weights = combined([(1, 1), (2, 2)], {"part": "client"})
    assert ranks == [0, 1] and weights == [0.25, 0.75]


def test_the_server_part_trains_as_fedavg_does():
    server, plain = toy("finp", {"part": "server"}).step(), toy("fedavg", mode="leader").step()
    assert all(torch.equal(server.updates[name].weights.raw, plain.updates[name].weights.raw) for name in plain.names)
    assert len(set(server.outcomes["0"].used.values())) > 1


@pytest.mark.parametrize("settings", [{}, {"aggregation": "pca"}, PAPER | {"penalty": "rownorm", "beta": 0.1}])
@pytest.mark.parametrize("nodes", [2, 4])
def test_it_learns(settings, nodes):
    assert toy("finp", settings, nodes=nodes, rounds=4).run().mean() > 0.8


@pytest.mark.parametrize("penalty", ["jacobian", "rownorm"])
def test_a_higher_rank_gives_a_smoother_model(penalty):
    def sharpness(rank):
        federation = toy("finp", {"beta": 0.5, "penalty": penalty, "penalty_every": 2}, epochs=5)
        site = federation.site("0")
        site.feedback = {"rank": rank}
        model = site.model_with(federation.learners["0"].train(1).weights)
        return jacobian_norms(*traced(model, site.data.train.tensors[0], model), 10, torch.Generator()).mean()

    assert sharpness(1) < 0.9 * sharpness(0)


def test_a_node_that_sits_out_or_diverges_keeps_its_rank():
    federation = toy("finp").step()
    before = {name: federation.site(name).feedback for name in "23"}
    federation.site("3").data.train.tensors[0][0] = math.nan
    federation.step(training=["0", "1", "3"])
    assert set(federation.outcomes["0"].used) == {"0", "1"}
    assert before == {name: federation.site(name).feedback for name in "23"}


def test_lost_uploads_cost_no_more_than_under_fedavg():
    run = {"options": {"skew": 0.5}, "mode": "leader", "leader": {"lose": 0.3}, "rounds": 15, "epochs": 1, "seed": 1}
    assert toy("finp", **run).run().mean() > toy("fedavg", **run).run().mean() - 0.03


def test_a_restart_and_gossip_on_a_full_graph_change_nothing():
    straight = toy("finp", rounds=3).run()
    assert same_models(straight, toy("finp", rounds=3).step().step().restart().run())
    assert toy("finp", rounds=3, mode="gossip").run().mean("loss") == pytest.approx(straight.mean("loss"), rel=1e-3)


def test_by_default_uploads_are_harder_to_trace_than_fedavgs():
    def traced(method):
        federation = toy(method, options={"skew": 0.7}, epochs=3).run()
        site, hits = federation.site("0"), []
        for index, name in enumerate(federation.names):
            inputs, targets = federation.site(name).data.train.tensors
            logits = (site.model_with(update.weights)(inputs) for update in federation.updates.values())
            losses = torch.stack([nn.functional.cross_entropy(each, targets, reduction="none") for each in logits])
            hits.append(losses.argmin(0) == index)
        return torch.cat(hits).float().mean()

    assert traced("finp") < traced("fedavg") - 0.2


class Lopsided(Blobs):
    """Inputs that say little, and one class that is nine tenths of every node's data."""

    name = "toy"

    def draw(self, count, index, generator):
        labels = (torch.rand(count, generator=generator) < 0.1).long()
        return torch.randn(count, 12, generator=generator) + 0.2 * labels[:, None], labels


def test_balance_still_lets_the_model_learn_which_class_is_common():
    run = {"task": f"{__file__}:Lopsided", "nodes": 4, "rounds": 6, "batch_size": 16}
    assert Federation(method="finp", **run).run().mean() > Federation(method="fedavg", **run).run().mean() - 0.02


class Tokens(Blobs):
    name = "toy"

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.unused = nn.Embedding(9, 8), nn.Linear(2, 2)
            self.attend = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
            self.recur, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 4)

        def forward(self, tokens):
            return self.head(self.recur(self.attend(self.embed(tokens)))[0][:, -1])

    def data(self, node):
        tokens = torch.randint(9, (16, 3), generator=torch.Generator().manual_seed(int(node)))
        return Parts(*[TensorDataset(tokens, tokens[:, -1] % 4)] * 3)

    def model(self):
        return self.Model()


def test_it_trains_a_model_with_embeddings_attention_and_recurrence():
    federation = Federation(method="finp", task=f"{__file__}:Tokens", nodes=2, tables={"finp": {"penalty_every": 1}})
    assert set(federation.step().step().outcomes["0"].used) == {"0", "1"}
    assert all(update.notes["eigenvalue"] and update.notes["trace"] for update in federation.updates.values())


def test_what_it_cannot_serve_is_refused():
    with pytest.raises(InputError, match="for classifiers"):
        toy("finp", task="Line")
    with pytest.raises(InputError, match="use jacobian"):
        toy("finp", {"penalty": "rownorm"}, "Point")
