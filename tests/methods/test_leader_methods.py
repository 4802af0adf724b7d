import pytest
import torch

from covey.errors import InputError
from covey.methods.scaffold import VARIATE
from support.toys import combine_points, same_models, toy

ONE_STEP = {"task": "Line", "options": {"groups": 2}, "batch_size": 64, "epochs": 1}


def gradient(site, weight, bias):
    weight, bias = weight.clone().requires_grad_(), bias.clone().requires_grad_()
    inputs, targets = site.data.train.tensors
    return torch.autograd.grad(site.task.loss(inputs @ weight.T + bias, targets), [weight, bias])


def test_fedavg_weighs_by_size_unless_told_not_to():
    for by_size, shares in [(True, [0.25, 0.75]), (False, [0.5, 0.5])]:
        federation = toy("fedavg", {"by_size": by_size}, nodes=2)
        updates = [learner.train(1) for learner in federation.learners.values()]
        updates[1] = type(updates[1])("1", updates[1].weights, 3 * updates[0].samples)
        assert list(federation.learners["0"].combine(1, iter(updates)).used.values()) == shares


def test_fedavg_can_keep_batch_norm_statistics_at_home():
    federation = toy("fedavg", {"keep_local": "running_"}).step()
    one, other = (federation.learners[name].state_dict() for name in "01")
    assert "1.running_mean" not in federation.updates["0"].weights.tensors
    assert torch.equal(one["0.weight"], other["0.weight"])
    assert not torch.equal(one["1.running_mean"], other["1.running_mean"])


def test_local_shares_nothing_and_is_fedavg_with_no_neighbours():
    federation = toy("local").run()
    assert federation.experiment.first.layout.size == 0
    assert federation.outcomes["0"].skip == {"1", "2", "3"}
    assert same_models(toy("local", nodes=1).run(), toy("fedavg", nodes=1).run())


def test_fedprox_without_a_pull_is_fedavg():
    models = (method.run().learners["0"].state_dict() for method in (toy("fedprox", {"mu": 0}), toy("fedavg")))
    torch.testing.assert_close(*models)  # only fedavg takes the fast step, which rounds differently


def test_fedprox_follows_the_gradient_of_the_proximal_loss():
    federation = toy("fedprox", {"mu": 2}, **ONE_STEP | {"epochs": 3})
    site = federation.site("0")
    start = values = [site.start.tensors[name] for name in ("weight", "bias")]
    for _ in range(3):
        terms = zip(values, gradient(site, *values), start, strict=True)
        values = [value - 0.1 * (slope + 2 * (value - anchor)) for value, slope, anchor in terms]
    torch.testing.assert_close(federation.step().updates["0"].weights.tensors["weight"], values[0])


def test_scaffold_turns_each_nodes_step_into_the_common_one():
    federation = toy("scaffold", **ONE_STEP)
    sites = [federation.site(name) for name in federation.names]

    def slopes():
        return [gradient(site, site.start.tensors["weight"], site.start.tensors["bias"])[0] for site in sites]

    first = slopes()
    federation.step()
    common = torch.stack(first).mean(0)
    torch.testing.assert_close(sites[0].memory["variate"]["weight"], first[0])
    torch.testing.assert_close(sites[0].start.tensors[VARIATE + "weight"], common)
    expected = sites[0].start.tensors["weight"] - 0.1 * (slopes()[0] - first[0] + common)
    torch.testing.assert_close(federation.step().updates["0"].weights.tensors["weight"], expected)


def test_scaffolds_common_variate_stays_the_mean_when_updates_miss_the_round():
    federation = toy("scaffold", **ONE_STEP).step(training="01")
    federation.learners["3"].train(2)  # too late to count
    federation.step(training="12")
    assert "variate" not in federation.site("3").memory
    total = sum(federation.site(name).memory["variate"]["weight"] for name in "012")
    torch.testing.assert_close(federation.site("3").start.tensors[VARIATE + "weight"], total / 4)


def test_scaffold_without_steps_leaves_the_variates_alone():
    assert not toy("scaffold", task="Line", epochs=0).step().site("0").memory["variate"]["weight"].any()


@pytest.mark.parametrize("run", [{"optimiser": {"momentum": 0.9}}, {"optimiser": {"name": "adam"}}, {"mode": "gossip"}])
def test_scaffold_refuses_what_its_maths_does_not_cover(run):
    with pytest.raises(InputError, match=r"plain SGD|cannot run in gossip"):
        toy("scaffold", **run)


@pytest.mark.parametrize(("values", "median"), [((0, 1, 2.5, 3, 100), 2.5), ((100, 1, 0, 2), 1.5), ((7,), 7)])
def test_fedmedian_takes_each_coordinates_middle(values, median):
    assert combine_points("fedmedian", [(value, -value) for value in values])[1] == [median, -median]
