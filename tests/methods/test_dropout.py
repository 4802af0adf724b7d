import pytest
import torch
from torch import nn

from covey.methods.common.training.dropout import Masks, speed_up_dropout


def test_fast_dropout_has_the_distribution_of_torchs():
    torch.manual_seed(0)
    layer, inputs = nn.Dropout(0.3), torch.ones(100_000, requires_grad=True)
    speed_up_dropout(layer)
    outputs = layer(inputs)
    outputs.sum().backward()
    assert outputs.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (outputs == 0).float().mean().item() == pytest.approx(0.3, abs=0.005)
    assert torch.equal(inputs.grad, outputs)
    assert torch.equal(layer.eval()(inputs), inputs)


@pytest.mark.parametrize("p", [1e-9, 0.01, 0.3, 0.9])
@pytest.mark.parametrize("shape", [(31, 257), (301, 301)])
def test_masks_drop_a_share_p_and_keep_the_mean(p, shape):
    torch.manual_seed(0)
    masks = Masks(p)
    values = torch.stack([masks.take(*shape) for _ in range(30)])
    assert values[values != 0].unique().item() == pytest.approx(1 / (1 - p), rel=1e-4)
    assert (values == 0).float().mean().item() == pytest.approx(p, abs=0.003)


def test_masks_are_independent_and_share_no_memory():
    torch.manual_seed(0)
    masks, drawn = Masks(0.5), []
    for _ in range(20):
        mask = masks.take(100, 100)
        drawn.append(mask.flatten().clone())
        mask.fill_(torch.nan)
    assert torch.allclose(torch.stack(drawn).corrcoef(), torch.eye(20), atol=0.05)


def test_masks_that_drop_nearly_everything_stay_finite():
    assert Masks(1 - 1e-9).take(1000, 1000).isfinite().all()
