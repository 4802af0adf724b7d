import numpy as np
import pytest
import pywt
import torch

from covey.methods.fedvsr.wavelet import bands, wavelet_loss
from covey.tasks.vsr.scores import charbonnier


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.manual_seed(0))


def loss_of(residual, wavelet="haar"):
    targets = torch.full_like(residual, 0.5)
    return wavelet_loss(targets + residual, targets, wavelet)


def test_the_bands_and_losses_of_one_block():
    residual = torch.tensor([1.0, 2, 3, 5, 8, 13, 21, 34]).view(1, 2, 1, 2, 2)
    expected = [30.759145, -7.424621, -13.788582, 3.181981, -22.980970, 5.303301, 10.253048, -2.474874]
    assert bands(residual).flatten().tolist() == pytest.approx(expected, abs=1e-5)
    assert float(loss_of(residual)) == pytest.approx(9.343911, abs=1e-5)
    assert float(charbonnier(residual)) == pytest.approx(10.875, abs=1e-5)


def test_an_odd_frame_count_repeats_the_last_frame():
    assert float(loss_of(torch.arange(12.0).view(1, 3, 1, 2, 2))) == pytest.approx(1.010173, abs=1e-5)
    assert bands(noise(1, 1, 3, 4, 4))[4:].abs().max() < 1e-12


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_constant_residual_costs_only_the_floor_in_any_precision(dtype):
    residual = torch.full((1, 2, 3, 4, 4), 0.25, dtype=dtype, requires_grad=True)
    loss = loss_of(residual)
    loss.backward()
    assert loss.item() == pytest.approx(3.162278e-5, rel=1e-4) and residual.grad.isfinite().all()


@pytest.mark.parametrize("wavelet", ["haar", "db2", "sym4", "bior2.2"])
@pytest.mark.parametrize("shape", [(2, 4, 3, 8, 6), (2, 5, 3, 4, 6), (2, 5, 3, 7, 9), (1, 1, 1, 1, 3)])
def test_the_transform_is_that_of_pywavelets(wavelet, shape):
    clips = noise(*shape)
    expected = pywt.dwtn(clips.numpy(), wavelet, axes=(1, 3, 4))
    np.testing.assert_allclose(bands(clips, wavelet), np.stack([expected[key] for key in sorted(expected)]), atol=1e-12)
    high = np.stack([band for key, band in expected.items() if key != "aaa"])
    assert float(loss_of(clips, wavelet)) == pytest.approx(np.sqrt(high**2 + 1e-9).mean(), rel=1e-9)


@pytest.mark.parametrize("wavelet", ["haar", "db2"])
@pytest.mark.parametrize("shape", [(1, 2, 2, 4, 2), (2, 3, 1, 2, 4), (1, 1, 1, 2, 2), (1, 3, 1, 3, 5)])
def test_the_gradient_is_right(wavelet, shape):
    def losses(residual):
        return loss_of(residual, wavelet) + residual.sum(), 0.3 * loss_of(residual, wavelet)

    assert torch.autograd.gradcheck(losses, noise(*shape).requires_grad_())


@pytest.mark.parametrize("wavelet", ["haar", "db2"])
def test_the_loss_stays_on_the_device_of_its_input(wavelet):
    assert loss_of(torch.empty(1, 3, 3, 8, 8, device="meta"), wavelet).device.type == "meta"
