"""The fast step against the ordinary one, which autograd takes."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, prune

from covey.methods.common.evidential import evidential_loss
from covey.methods.common.optimisers import PlainSgd
from covey.methods.common.progress import TrainingOptions
from covey.methods.common.training import fast_step
from covey.methods.common.training.dropout import FastDropout, Masks, speed_up_dropout
from covey.methods.common.training.fast_step import FastStep, fast_step_for
from covey.methods.common.training.loop import fit, fit_outputs
from covey.methods.fedavg import FedAvg
from support import toys
from support.federation import Federation
from support.toys import CLASSES, FEATURES, same_models, toy

RATE = 0.1


def mlp(*middle):
    first = nn.Linear(FEATURES, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3)
    return nn.Sequential(*first, *middle, nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, CLASSES))


def changed(change):
    def build():
        model = mlp()
        change(model)
        return model

    return build


def used_twice(layer):
    return mlp(layer, nn.ReLU(), layer)


def tied_by_storage():
    model = mlp(nn.Linear(16, 16))
    model[5].weight.data = model[4].weight.data
    return model


class Doubled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def halve_gradient(parameter):
    parameter.grad /= 2


def kept_in_evaluation(layer):
    layer.eval().train = lambda mode=True: layer
    return layer


def with_buffers(layer, *names):
    for name in names:
        value = getattr(layer, name).detach()
        delattr(layer, name)
        layer.register_buffer(name, value)
    return layer


def tied_by_a_view():
    model = mlp(nn.Linear(16, 16))
    del model[5].weight
    model[5].weight = model[4].weight.t()
    return model


MODELS = {  # each with the number of layers that take the fast step
    "an MLP": (mlp, 7),
    "one layer": (lambda: nn.Sequential(nn.Linear(FEATURES, CLASSES)), 1),
    "a bare layer": (lambda: nn.Linear(FEATURES, CLASSES), 1),
    "nested stacks": (lambda: nn.Sequential(nn.Flatten(), mlp(nn.Sequential(nn.Linear(16, 16), nn.ReLU()))), 9),
    "BatchNorm first": (lambda: nn.Sequential(nn.BatchNorm1d(FEATURES, eps=0.1, momentum=0.3), mlp()), 8),
    "no bias": (lambda: mlp(nn.Linear(16, 16, bias=False)), 8),
    "ReLU in place": (lambda: mlp(nn.Linear(16, 16), nn.ReLU(inplace=True)), 9),
    "dropout twice": (lambda: mlp(nn.Dropout(0.1)), 8),
    "dropout in place": (lambda: mlp(nn.Linear(16, 16), nn.Dropout(0.2, inplace=True)), 5),
    "dropout of nothing": (lambda: mlp(nn.Dropout(0)), 4),
    "another activation": (lambda: mlp(nn.LeakyReLU(inplace=True)), 4),
    "BatchNorm with a cumulative mean": (lambda: mlp(nn.BatchNorm1d(16, momentum=None)), 4),
    "BatchNorm with no parameters": (lambda: mlp(nn.BatchNorm1d(16, affine=False)), 4),
    "BatchNorm with no statistics": (lambda: mlp(nn.BatchNorm1d(16, track_running_stats=False)), 4),
    "BatchNorm kept in evaluation mode": (lambda: mlp(kept_in_evaluation(nn.BatchNorm1d(16))), 4),
    "BatchNorm with a fixed scale": (lambda: mlp(with_buffers(nn.BatchNorm1d(16), "weight")), 4),
    "a weight that is a buffer": (lambda: mlp(with_buffers(nn.Linear(16, 16), "weight")), 4),
    "a layer of buffers": (lambda: mlp(with_buffers(nn.Linear(16, 16), "weight", "bias")), 4),
    "a subclass of Linear": (lambda: mlp(Doubled(16, 16)), 4),
    "a subclass of Sequential": (lambda: mlp(Residual(nn.Linear(16, 16))), 4),
    "a parametrisation": (lambda: mlp(parametrizations.weight_norm(nn.Linear(16, 16))), 4),
    "pruning": (lambda: mlp(prune.random_unstructured(nn.Linear(16, 16), "weight", 0.5)), 4),
    "a layer used twice": (lambda: used_twice(nn.Linear(16, 16)), 6),
    "weights tied by their storage": (tied_by_storage, 4),
    "weights tied by a view": (tied_by_a_view, 5),
    "a frozen start": (changed(lambda model: model[:2].requires_grad_(False)), 3),
    "a frozen middle": (changed(lambda model: model[4].requires_grad_(False)), 4),
    "a frozen bias": (changed(lambda model: model[0].bias.requires_grad_(False)), 0),
    "a forward hook": (changed(lambda model: model[4].register_forward_hook(lambda _, __, out: out * 2)), 4),
    "a pre-hook": (changed(lambda model: model[2].register_forward_pre_hook(lambda _, given: given[0] + 1)), 2),
    "a hook on the stack": (changed(lambda model: model.register_forward_hook(lambda _, __, out: out * 2)), 0),
    "a backward hook": (changed(lambda model: model[4].register_full_backward_hook(lambda _, g, __: (g[0] / 2,))), 4),
    "a gradient hook": (changed(lambda model: model[4].weight.register_hook(torch.neg)), 4),
    "a late gradient hook": (
        changed(lambda model: model[4].bias.register_post_accumulate_grad_hook(halve_gradient)),
        4,
    ),
    "a gradient left over": (changed(lambda model: setattr(model[4].bias, "grad", torch.ones(16))), 4),
    "a replaced forward": (changed(lambda model: setattr(model[2], "forward", torch.tanh)), 2),
    "rows of patches": (lambda: nn.Sequential(nn.Unflatten(1, (2, 6)), nn.Linear(6, 2), nn.Flatten()), 1),
}


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@pytest.fixture(scope="module")
def site():
    return replace(toy("fedavg", nodes=1, epochs=2, options={"train": 50}).site("0"), round=1)


@pytest.fixture
def same_masks(monkeypatch):
    """The fast step draws its masks ahead, and so gets other ones than autograd would."""
    monkeypatch.setattr(Masks, "take", lambda masks, *shape: FastDropout(masks.p)(torch.ones(shape)))


def site_with(site, build, chosen=trainable):
    torch.manual_seed(0)
    model = build()
    speed_up_dropout(model)
    return replace(site, model=model, optimiser=PlainSgd(chosen(model), RATE))


def assert_both_ways_agree(site, build, criterion_for=lambda model: cross_entropy, chosen=trainable):
    fast = site_with(site, build, chosen)
    before = copy.deepcopy(fast.model.state_dict())
    fast_notes = fit_outputs(fast, criterion_for(fast.model))
    usual = site_with(site, build, chosen)
    criterion = criterion_for(usual.model)
    usual_notes = fit(usual, lambda batch: criterion(usual.model(batch[0]), batch[1]), lambda: None)
    assert fast_notes == pytest.approx(usual_notes, rel=1e-5)
    torch.testing.assert_close(fast.model.state_dict(), usual.model.state_dict(), rtol=1e-4, atol=1e-5)
    assert any(not torch.equal(before[name], tensor) for name, tensor in fast.model.state_dict().items())


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_under_autograd(site, same_masks, name):
    build, passes = MODELS[name]
    model = site_with(site, build).model
    assert len(FastStep(model, trainable(model), cross_entropy).passes) == passes
    assert_both_ways_agree(site, build)


CRITERIA = {
    "evidential": lambda model: lambda logits, targets: evidential_loss(logits, targets, 0.5, "softplus"),
    "in place": lambda model: lambda logits, targets: cross_entropy(logits.mul_(2), targets),
    "with decay": lambda model: lambda *pair: cross_entropy(*pair) + sum(p.square().sum() for p in trainable(model)),
    "of a weight alone": lambda model: lambda *_: model[4].weight.square().sum(),
}


@pytest.mark.parametrize("name", CRITERIA)
def test_any_loss_trains_as_under_autograd(site, same_masks, name):
    assert_both_ways_agree(site, mlp, CRITERIA[name])


BATCHES = {
    "soft targets": lambda inputs, targets: (inputs, torch.eye(CLASSES)[targets].add(1).softmax(1)),
    "ignored targets": lambda inputs, targets: (inputs, targets.masked_fill(targets == 0, -100)),
    "inputs by column": lambda inputs, targets: (inputs.t().contiguous().t(), targets),
    "a third tensor": lambda inputs, targets: (inputs, targets, targets),
    "sparse inputs": lambda inputs, targets: (inputs.to_sparse(), targets),
}


@pytest.mark.parametrize("name", BATCHES)
def test_any_batch_trains_as_under_autograd(site, same_masks, name):
    task = copy.copy(site.task)
    task.batches = lambda *arguments: (BATCHES[name](*batch) for batch in site.task.batches(*arguments))
    assert_both_ways_agree(replace(site, task=task), mlp)


class Head(nn.Linear):
    def forward(self, outputs, targets):
        return cross_entropy(super().forward(outputs), targets)


def test_a_private_head_is_trained_with_the_model_and_its_gradients_are_cleared(site, same_masks):
    def trained(train):
        own = site_with(site, mlp)
        own.private = nn.ModuleDict({"head": Head(CLASSES, CLASSES)})
        own.optimiser = PlainSgd(trainable(own.model) + trainable(own.private), RATE)
        train(own, own.private["head"])
        assert own.private["head"].weight.grad is None
        return own.model.state_dict() | own.private.state_dict()

    usual = trained(lambda own, head: fit(own, lambda batch: head(own.model(batch[0]), batch[1]), lambda: None))
    torch.testing.assert_close(trained(fit_outputs), usual, rtol=1e-4, atol=1e-5)


class HoldsTheModel(FedAvg):
    def private(self, task, model, parts):
        return {"same": model}


def test_a_layer_that_a_private_module_also_holds_moves_once_a_step():
    methods = f"{__file__}:HoldsTheModel", "fedavg"
    held, usual = (Federation(method=method, task=f"{toys.__file__}:Blobs", nodes=2).step() for method in methods)
    assert held.site("0").weights.buffer == usual.site("0").weights.buffer


def test_a_parameter_that_the_optimiser_lacks_does_not_move(site, same_masks):
    assert_both_ways_agree(site, mlp, chosen=lambda model: trainable(model)[:-1])


def test_a_hook_on_all_modules_is_obeyed(site):
    with nn.modules.module.register_module_forward_hook(lambda _, __, outputs: outputs * 0.9):
        assert_both_ways_agree(site, mlp)


def test_autocast_is_obeyed(site):
    with torch.autocast("cpu", cache_enabled=False):
        assert_both_ways_agree(site, mlp)


def test_an_mlp_is_trained_without_autograd(site, monkeypatch):
    monkeypatch.delattr(torch.autograd, "backward")
    assert fit_outputs(site_with(site, mlp), cross_entropy)["steps"] == 8


BREAKAGES = {
    "no operations": lambda patch: patch.setattr(fast_step, "aten", SimpleNamespace()),
    "a missing function": lambda patch: patch.delattr(torch, "_log_softmax_backward_data"),
    "another signature": lambda patch: patch.setattr(torch, "native_batch_norm", lambda inputs: inputs),
    "another result": lambda patch: patch.setattr(torch, "_log_softmax_backward_data", lambda gradient, *_: gradient),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_autograd_takes_over_if_torchs_private_operations_change(site, monkeypatch, name):
    assert fast_step_for(site_with(site, mlp), cross_entropy)
    monkeypatch.setattr(fast_step, "_agrees_with_autograd", fast_step._agrees_with_autograd.__wrapped__)
    BREAKAGES[name](monkeypatch)
    assert fast_step_for(site_with(site, mlp), cross_entropy) is None
    assert_both_ways_agree(site, mlp)


@pytest.mark.parametrize(
    "setting", [{"steps": 2}, {"accumulate": 2}, {"clip": 1}, {"warmup": 9}, {"precision": "bf16"}]
)
def test_each_setting_of_the_loop_leaves_training_to_autograd(site, setting):
    assert fast_step_for(replace(site_with(site, mlp), loop=TrainingOptions(**setting)), cross_entropy) is None


def test_a_hook_on_the_optimiser_sees_every_gradient(site):
    site, seen = site_with(site, mlp), []
    site.optimiser.register_step_pre_hook(lambda *_: seen.append(site.model[0].weight.grad is not None))
    fit_outputs(site, cross_entropy)
    assert seen == [True] * 8


def test_a_batch_that_is_not_two_tensors_is_left_alone(site):
    fast, inputs = fast_step_for(site_with(site, mlp), cross_entropy), torch.ones(2, FEATURES)
    for batch in ({"input": inputs}, [inputs, [inputs, inputs]], [[inputs], inputs], [inputs], inputs):
        assert fast.descend(batch, RATE) is None


def test_a_label_beyond_the_classes_is_still_refused(site):
    with pytest.raises(IndexError, match="out of bounds"):
        fit_outputs(site_with(site, lambda: nn.Linear(FEATURES, CLASSES - 1)), cross_entropy)


class Unmoved(FedAvg):
    def adjust_gradients(self, site):
        for parameter in site.model.parameters():
            parameter.grad.zero_()


class Indifferent(FedAvg):
    def loss(self, site, batch):
        return 0 * super().loss(site, batch)


@pytest.mark.parametrize("method", [Unmoved, Indifferent])
def test_a_method_that_changes_the_loss_or_the_gradients_is_obeyed(site, method):
    site = site_with(site, mlp)
    before = copy.deepcopy(trainable(site.model))
    assert method().train(site)["steps"]
    assert all(map(torch.equal, before, trainable(site.model)))


def test_a_restart_changes_no_bit():
    def federation():
        built = toy("fedavg")
        built.experiment.model[2] = nn.Dropout()
        return built.restart()

    assert same_models(federation().run(), federation().step().step().restart().run())
