import pytest
import torch
from torch import nn

from covey.node.config.schema import Config
from covey.node.learning.learning_rate import default_rate
from covey.settings import Settings
from covey.tasks.base import Setup, Task

SAVED = nn.Linear(20, 20).state_dict()


def scratch():
    return nn.Sequential(nn.Linear(20, 20), nn.LayerNorm(20), nn.Linear(20, 3))


def pretrained():
    model = scratch()
    model[0].load_state_dict(SAVED)
    return model


def seeded(build):
    torch.manual_seed(7)
    return build()


def with_own_generator():
    model = scratch()
    nn.init.normal_(model[0].weight, generator=torch.Generator().manual_seed(7))
    return model


def frozen():
    model = pretrained()
    model[0].requires_grad_(False)
    return model


def identity():
    model = scratch()
    nn.init.eye_(model[0].weight)
    return model


def rate(build, own_optimiser=None, **optimiser):
    task = Task(Setup(("0",)), Settings())
    task.model = build
    if own_optimiser:
        task.optimiser = own_optimiser
    model = build()
    before = torch.get_rng_state()
    chosen = default_rate(Config.parse({"model": "nets.py:net", "optimiser": optimiser}), task, model)
    assert torch.equal(before, torch.get_rng_state())
    assert chosen is None or f"{chosen.lr:g}" in chosen.notice
    return chosen and chosen.lr


@pytest.mark.parametrize(
    "build", [scratch, lambda: seeded(scratch), with_own_generator, frozen, identity, lambda: nn.LazyLinear(3)]
)
def test_weights_that_are_trained_from_scratch_keep_the_usual_rate_under_sgd(build):
    assert rate(build) is None and rate(build, momentum=0.9) is None
    assert rate(build, name="adam") == rate(build, name="adamw") == 0.001


@pytest.mark.parametrize("build", [pretrained, lambda: seeded(pretrained)])
def test_a_pretrained_model_gets_a_lower_rate(build):
    assert (rate(build), rate(build, momentum=0.9), rate(build, name="adamw")) == (0.01, 0.001, 0.0001)


def test_the_rate_suits_a_tasks_own_optimiser_unless_that_sets_its_own():
    assert rate(scratch, torch.optim.RMSprop) == 0.001
    assert rate(pretrained, torch.optim.SGD) == 0.01
    assert rate(pretrained, torch.optim.Adadelta) is None
    assert rate(pretrained, lambda parameters, lr: torch.optim.Adam(parameters, 3e-5)) is None
