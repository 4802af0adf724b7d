import json
from pathlib import Path

import pytest
import torch

from covey.errors import InputError
from covey.tasks.vsr.models import build_model
from covey.tasks.vsr.motion import clues, find_flow
from covey.tasks.vsr.scaling import bicubic, degrade, to_floats
from support.footage import CPU, save_frames, save_video, scene, video_federation, vsr_task
from support.pages import Page
from support.toys import same_models

RECURRENT = f"{Path(__file__).parents[3]}/examples/recurrent_vsr.py:Recurrent"


def test_motion_is_found_to_a_fraction_of_a_pixel():
    grey = to_floats(degrade(to_floats(scene(10, 128, 128, grain=10))))[:, :1]
    flow = find_flow(grey, torch.tensor([0, 9]), torch.tensor([1, 0]))[..., 8:-8, 8:-8]
    assert (flow[0] + 0.25).abs().mean() < 0.05 and (flow[1] - 2.25).abs().mean() < 0.1


def test_a_neighbour_across_a_cut_or_in_another_clip_gives_next_to_no_clues():
    one, other = (to_floats(degrade(to_floats(scene(2, 128, 128, seed))))[:, :1] for seed in (0, 1))
    panning, cut = (clues(torch.stack([one[0], second])[None], 1).abs().mean() for second in (one[1], other[0] / 2))
    assert cut < panning / 10
    torch.testing.assert_close(clues(torch.stack([one, other]), 3)[:2], clues(one[None], 3))


@pytest.mark.parametrize("name", ["tiny", "small", "large", RECURRENT])
@pytest.mark.parametrize("shape", [(2, 3, 3, 5, 9), (1, 1, 3, 1, 1)])
def test_every_model_starts_as_bicubic_at_any_size(name, shape):
    clips = torch.rand(shape, generator=torch.manual_seed(0))
    torch.testing.assert_close(build_model(name)(clips), bicubic(clips))


def test_training_beats_bicubic_on_a_new_clip_and_the_neighbours_help(tmp_path):
    federation = video_federation(tmp_path, "fedvsr", options={"crops": 24, "zoom": 1}, lr=0.01, rounds=3).run()
    model, new = federation.site("0").model, str(save_frames(tmp_path / "new", scene(5, 96, 96, seed=9)))
    moving, still = (task.score(model, task.read(new), CPU) for task in (vsr_task(), vsr_task(repeat_frame=True)))
    assert moving["psnr_y"] > still["psnr_y"] + 0.1 and moving["psnr_y"] > moving["bicubic_psnr_y"] + 0.3


@pytest.mark.parametrize(
    ("method", "run"),
    [
        *((method, {}) for method in ("fedvsr", "fedprox", "fedmedian")),
        ("scaffold", {"optimiser": {"name": "sgd"}, "lr": 1.0}),
        ("trust", {"mode": "gossip"}),
    ],
)
def test_methods_train_on_video_and_a_restart_changes_no_byte(tmp_path, method, run):
    straight = video_federation(tmp_path, method, **run).run()
    assert straight.site("0").model.tail.weight.any()
    assert same_models(straight, video_federation(tmp_path, method, **run).step().restart().run())


def test_a_model_of_the_wrong_shape_is_explained(tmp_path):
    (tmp_path / "same_size.py").write_text("from torch.nn import Identity")
    with pytest.raises(InputError, match=r"gives shape \[1, 3, 3, 12, 12\].*\[1, 3, 3, 48, 48\]"):
        video_federation(tmp_path, "fedvsr", model=f"{tmp_path}/same_size.py:Identity")
    vsr_task(try_model=False).check(torch.nn.Identity(), None)
    with pytest.raises(InputError, match="use tiny, small, large"):
        video_federation(tmp_path, "fedvsr", model="mlp")


def test_daemons_train_on_videos_and_the_run_evaluates_predicts_and_reports(workplace):
    for seed, site in enumerate(("north", "south")):
        save_video(workplace.folder / "sites" / site / "clip.mp4", scene(24, seed=seed))
    small = "--rounds 2 --threads 1 --set vsr.crops=4 --set vsr.test_crops=1 --set vsr.memory_mb=0.1"
    workplace(f"run --task vsr --method fedvsr --data sites/{{node}} {small} --out run")
    assert list(workplace.summary()["nodes"]) == ["north", "south"] and workplace.events("north")[0]["leader"]
    scores = json.loads(workplace("evaluate run --data sites/north --json").out)
    assert scores["psnr"] > scores["bicubic_psnr"]
    save_video(workplace.folder / "in.mp4", scene(3, 16, 16))
    assert "wrote 3" in workplace("predict run in.mp4 --out out.mp4").out
    workplace("report run")
    assert "original" in Page(workplace.folder / "run/report.html").texts
