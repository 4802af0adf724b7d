import pytest
import torch
from torch import nn

from covey.errors import InputError
from covey.methods.fedalign import FedAlign, stretch
from support.toys import toy


def test_the_stretch_is_the_top_singular_value_of_the_maps_product():
    torch.manual_seed(0)
    for places in (1, 6):
        inputs, outputs = torch.rand(4, 3, places), torch.rand(4, 5, places)
        exact = torch.linalg.matrix_norm(inputs @ outputs.mT / places, 2)
        torch.testing.assert_close(stretch(inputs, outputs), exact)


def test_the_gradient_is_that_of_a_layer_which_is_really_narrower():
    site = toy("fedalign").site("0")
    inputs, targets = site.data.train.tensors
    loss = FedAlign().loss(site, (inputs, targets))
    plain, layer = site.task.loss(site.model(inputs), targets), site.model[0]
    narrow = nn.functional.linear(inputs[:, :3], layer.weight[:4, :3], layer.bias[:4])
    full = (inputs.norm(dim=1) * layer(inputs).norm(dim=1)).detach()
    gap = (full - inputs[:, :3].norm(dim=1) * narrow.norm(dim=1)).square().mean()
    expected = plain + 0.45 * (plain / gap).detach() * gap
    assert loss.item() == pytest.approx(1.45 * plain.item())
    torch.testing.assert_close(*(torch.autograd.grad(each, layer.weight) for each in (loss, expected)))


def test_the_layers_before_the_block_learn_from_the_task_alone():
    site = toy("fedalign").site("0")
    site.model = nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
    inputs, targets = site.data.train.tensors
    losses = FedAlign().loss(site, (inputs, targets)), site.task.loss(site.model(inputs), targets)
    torch.testing.assert_close(*(torch.autograd.grad(loss, site.model[0].weight) for loss in losses))


def test_a_named_block_of_convolutions_counts_each_batch_once():
    site = toy("fedalign").site("0")
    block = nn.Sequential(nn.Conv2d(1, 8, 2), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 4, 2))
    site.model = nn.Sequential(nn.Unflatten(1, (1, 3, 4)), block, nn.Flatten(), nn.Linear(8, 4))
    FedAlign(block="1").loss(site, site.data.train.tensors).backward()
    assert block[1].num_batches_tracked == 1 and block[0].weight.grad.isfinite().all()


def test_it_learns():
    assert toy("fedalign").run().mean() > 0.8


def test_a_missing_block_is_refused_with_the_choices():
    with pytest.raises(InputError, match="such as 0"):
        toy("fedalign", {"block": "layer4"})
    with pytest.raises(InputError, match="deeper model"):
        toy("fedalign", task="Line")
