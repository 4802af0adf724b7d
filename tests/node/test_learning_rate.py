import pytest
import torch
from torch import nn

from covey.methods.base import Method
from covey.node.config.file import as_saved
from covey.node.config.schema import Config
from covey.node.learning.inputs import Inputs, check_settings_kept
from covey.node.learning.learning_rate import default_rate, undecided_keys
from covey.node.learning.preparation import check_settings, prepare_checked
from covey.node.storage.run_folder import RunFolder
from covey.settings import Settings
from covey.tasks.base import Setup, Task
from support.toys import CLASSES, FEATURES, Blobs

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


def frozen_at_random():
    model = scratch()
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
    "build",
    [scratch, lambda: seeded(scratch), with_own_generator, frozen_at_random, identity, lambda: nn.LazyLinear(3)],
)
def test_weights_that_are_trained_from_scratch_keep_the_usual_rate_under_sgd(build):
    assert rate(build) is None and rate(build, momentum=0.9) is None
    assert rate(build, name="adam") == rate(build, name="adamw") == 0.001


@pytest.mark.parametrize("build", [pretrained, lambda: seeded(pretrained)])
def test_a_pretrained_model_gets_a_lower_rate(build):
    assert (rate(build), rate(build, momentum=0.9), rate(build, name="adamw")) == (0.01, 0.001, 0.0001)


def test_a_head_on_a_frozen_pretrained_base_gets_adamw_unless_an_optimiser_was_chosen():
    assert (rate(frozen), rate(frozen, name="adam")) == (0.003, 0.001)
    assert rate(frozen, name="sgd") is rate(frozen, momentum=0.9) is rate(frozen, torch.optim.SGD) is None


class Probe(Blobs):
    name = "toy"

    def model(self):
        return nn.Sequential(nn.ZeroPad1d((0, 20 - FEATURES)), *frozen()[:2], nn.Linear(20, CLASSES))


class NeedsSgd(Method):
    needs_plain_sgd = True


class StepsByHand(Method):
    def train(self, site):
        return {}


def prepared(**settings):
    config = Config.parse({"task": f"{__file__}:Probe", "method": "fedavg"} | settings)
    settled = check_settings(check_settings(config))  # as a cluster saves it, and as a site then reads it
    return settled, prepare_checked(settled, ["0"], ["0"], frozen=["1.weight", "1.bias"])


def test_the_chosen_optimiser_is_used_and_saved_and_a_cluster_resumes_with_it(tmp_path):
    settled, experiment = prepared()
    optimiser = experiment.site("0", experiment.model, torch.device("cpu")).optimiser
    assert (type(optimiser), optimiser.param_groups[0]["lr"]) == (torch.optim.AdamW, 0.003)
    assert "AdamW" in experiment.task.notices[0]
    saved = check_settings(as_saved(experiment.config))
    assert (saved.optimiser.name, saved.lr, undecided_keys(saved)) == ("adamw", 0.003, set())
    assert check_settings_kept(RunFolder(tmp_path), Inputs.of(experiment), settled) == []


@pytest.mark.parametrize(
    "given",
    [
        {"lr": 0.1},
        {"optimiser": {"name": "sgd"}},
        {"method": f"{__file__}:NeedsSgd"},
        {"method": f"{__file__}:StepsByHand"},
    ],
)
def test_sgd_stays_where_it_was_chosen_or_may_be_needed(given):
    config = prepared(**given)[1].config
    assert (config.optimiser.name, config.lr) == ("sgd", 0.1)


@pytest.mark.parametrize(("given", "total"), [({"steps": 5}, 15), ({"batch_size": 30}, 18)])
def test_a_warm_up_that_outlasts_the_run_gets_a_notice(given, total):
    def notices(warmup):
        return prepared(lr=0.1, rounds=3, optimiser={"warmup": warmup}, **given)[1].task.notices

    assert notices(total) == [] and f"{total} steps in the whole run" in notices(total + 1)[0]


def test_the_rate_suits_a_tasks_own_optimiser_unless_that_sets_its_own():
    assert rate(scratch, torch.optim.RMSprop) == 0.001
    assert rate(pretrained, torch.optim.SGD) == 0.01
    assert rate(pretrained, torch.optim.Adadelta) is None
    assert rate(pretrained, lambda parameters, lr: torch.optim.Adam(parameters, 3e-5)) is None
