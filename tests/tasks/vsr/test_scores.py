import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from covey.errors import InputError
from covey.tasks.vsr.scaling import luma
from covey.tasks.vsr.scores import frame_scores
from support.footage import CPU, save_frames, scene, vsr_task


def flat(level, side=16):
    return torch.full((3, side, side), level, dtype=torch.uint8)


def test_flat_frames():
    scores = frame_scores(flat(100), flat(105))
    assert (scores["psnr"], scores["ssim"]) == pytest.approx((34.151404, 0.998811), abs=1e-5)
    assert scores["psnr_y"] == pytest.approx(34.151404 + 20 * np.log10(255 / 219), abs=1e-4)
    assert float(16 + luma(torch.tensor([1.0, 0, 0]).view(3, 1, 1))) == pytest.approx(81.481)


def test_identical_frames_are_capped_and_tiny_ones_refused():
    assert frame_scores(flat(7), flat(7)) == pytest.approx({"psnr": 100, "psnr_y": 100, "ssim": 1, "ssim_y": 1})
    with pytest.raises(ValueError, match="11x11"):
        frame_scores(flat(7, 10), flat(7, 10))


def test_ssim_follows_its_definition():
    one, other = scene(2, 20, 24)
    bell = np.exp(-((np.arange(11) - 5) ** 2) / 4.5)
    window = np.outer(bell, bell) / bell.sum() ** 2
    x, y = one.double().numpy(), other.double().numpy()
    planes = sliding_window_view(np.stack([x, y, x * x, y * y, x * y]), (11, 11), (2, 3))
    mx, my, xx, yy, xy = (planes * window).sum((-1, -2))
    above = (2 * mx * my + 2.55**2) * (2 * (xy - mx * my) + 7.65**2)
    below = (mx**2 + my**2 + 2.55**2) * (xx - mx**2 + yy - my**2 + 7.65**2)
    assert frame_scores(one, other)["ssim"] == pytest.approx((above / below).mean(), abs=1e-5)


def evaluate(folder, model=None, **options):
    task = vsr_task(**options)
    return task.score(model or task.model(), task.read(str(folder)), CPU)


def test_clips_count_equally_and_an_untrained_model_is_bicubic(tmp_path):
    short = evaluate(save_frames(tmp_path / "short", scene(1, grain=8)))
    long = evaluate(save_frames(tmp_path / "long", scene(5)))
    both = evaluate(tmp_path)
    assert both == pytest.approx({name: (short[name] + long[name]) / 2 for name in both})
    assert all(both[name] == both[f"bicubic_{name}"] for name in ("psnr", "psnr_y", "ssim", "ssim_y"))


def test_vmaf_prefers_the_sharper_picture(tmp_path):
    def blocks(clips):
        return clips.mean((3, 4), keepdim=True).expand(-1, -1, -1, 96, 96)

    scores = evaluate(save_frames(tmp_path, scene(3, 96, 96, grain=8)), blocks, vmaf=True)
    assert 0 <= scores["vmaf"] < 10 < 40 < scores["bicubic_vmaf"] <= 100


def test_lpips_gets_float_frames_to_normalise_or_says_what_to_install(tmp_path, monkeypatch):
    class Brightest(torch.nn.Module):
        def forward(self, output, target, normalize):
            return normalize * target.max()

    save_frames(tmp_path, flat(51)[None])
    monkeypatch.setitem(sys.modules, "lpips", SimpleNamespace(LPIPS=lambda net, verbose: Brightest()))
    scores = evaluate(tmp_path, lpips="alex")
    assert (scores["lpips"], scores["bicubic_lpips"]) == pytest.approx((0.2, 0.2))
    monkeypatch.setitem(sys.modules, "lpips", None)
    with pytest.raises(InputError, match=r"pip install '\.\[lpips\]'"):
        evaluate(tmp_path, lpips="alex")
