from itertools import product

import pytest
import torch

from covey.errors import InputError
from covey.tasks.vsr.scaling import degrade, to_bytes, to_floats
from covey.tasks.vsr.video import VideoFile
from support.footage import counting, numbers_of, save_frames, save_video, scene, vsr_task


def held(task, part):
    """Each node's frames in this part, as (clip, number)."""
    parts = (getattr(task.spans(node), part) for node in task.setup.nodes)
    return [{(span.footage.high.path, number) for span in spans for number in span.numbers} for spans in parts]


def epoch(task, seed=0, node="0"):
    batches = task.batches(task.data(node).train, 4, torch.Generator().manual_seed(seed))
    return [torch.cat(column) for column in zip(*batches, strict=True)]


def test_many_clips_are_split_whole(tmp_path):
    for clip in range(20):
        save_frames(tmp_path / str(clip), counting(3, 16, 16))
    task = vsr_task(tmp_path, nodes=2)
    clips = [
        [{int(path.name) for path, _ in own} for own in held(task, part)] for part in ("train", "validation", "test")
    ]
    assert [[len(own) for own in part] for part in clips] == [[7, 7], [1, 1], [2, 2]]
    assert [set.union(*own) for own in zip(*clips, strict=True)] == [set(range(10)), set(range(10, 20))]


def test_scores_on_a_clip_that_the_run_had_are_said_not_to_be_held_out(tmp_path):
    task = vsr_task(tmp_path / "sites" / "{node}")
    own, other = (save_frames(tmp_path / "sites" / name / "clip", counting(3, 16, 16)) for name in ("0", "other"))
    task.read(str(other))
    assert not task.notices
    task.read(str(own))
    assert "not held-out" in task.notices[0]


def test_each_kinetics_class_goes_to_one_node(tmp_path):
    for action, clip in product(("archery", "baking"), range(3)):
        save_video(tmp_path / "train" / action / f"{clip}.mp4", counting(4))
    task = vsr_task(tmp_path, nodes=2, split="by:folder")
    assert [{path.parent.name for path, _ in own} for own in held(task, "train")] == [{"archery"}, {"baking"}]
    with pytest.raises(InputError, match="too few for 3 nodes"):
        vsr_task(tmp_path, nodes=3, split="by:folder").data("0")
    with pytest.raises(InputError, match="split by blocks, iid, by:folder"):
        vsr_task(tmp_path, split="dirichlet:1").data("0")


@pytest.mark.parametrize(("length", "nodes"), [(10, 1), (17, 2), (60, 3)])
def test_one_video_is_split_by_time_with_a_gap_before_all_test_frames(tmp_path, length, nodes):
    task = vsr_task(save_video(tmp_path / "clip.mp4", counting(length)), nodes, crops=16)
    shares = [own for part in ("train", "validation", "test") for own in held(task, part)]
    assert sum(map(len, shares)) == len(set.union(*shares)) == length - 3
    first_test = min(number for own in held(task, "test") for _, number in own)
    for node, own in enumerate(held(task, "train")):
        seen = numbers_of(to_bytes(epoch(task, node=str(node))[1]).flatten(0, 1))
        assert set(seen) <= {number for _, number in own} and max(seen) < first_test - 3
        assert min(numbers_of(to_bytes(task.data(str(node)).test[0][1]))) >= first_test


@pytest.mark.parametrize(("length", "nodes", "words"), [(2, 1, "one sample takes 3"), (16, 2, "takes 17")])
def test_a_clip_that_is_too_short_is_named(tmp_path, length, nodes, words):
    with pytest.raises(InputError, match=f"brief is too short: it has {length} frames.*{words}"):
        vsr_task(save_frames(tmp_path / "brief", counting(length)), nodes).data("0")


def test_an_epoch_follows_from_its_generator_alone(tmp_path):
    task = vsr_task(save_frames(tmp_path, scene(12, 45, 70)), crops=6)
    inputs, targets = epoch(task)
    assert inputs.shape == (6, 3, 3, 8, 8) and targets.shape == (6, 3, 3, 32, 32)
    assert (inputs - to_floats(degrade(targets))).abs().max() < 1.01 / 255
    assert torch.equal(epoch(task)[1], targets) and not torch.equal(epoch(task, seed=1)[1], targets)


def test_frames_smaller_than_the_crop_are_used_whole(tmp_path):
    assert epoch(vsr_task(save_frames(tmp_path, scene(12, 23, 70))))[1].shape[-2:] == (20, 20)


def test_given_inputs_stay_in_step_with_their_targets(tmp_path):
    frames = scene()
    save_frames(tmp_path / "hr", frames)
    save_frames(tmp_path / "lr", frames[..., ::4, ::4].div(2, rounding_mode="floor"))
    inputs, targets = epoch(vsr_task(tmp_path, crops=12))
    corners = torch.stack([targets[..., top::4, left::4] for top, left in product((0, 3), repeat=2)])
    assert (corners / 2 - inputs).abs().flatten(2).amax(2).amin(0).max() < 1 / 255


def test_a_video_beyond_the_memory_limit_is_decoded_in_small_pieces(tmp_path, monkeypatch):
    decoded, pixels = [], VideoFile._pixels
    monkeypatch.setattr(VideoFile, "_pixels", lambda *arguments: decoded.append(arguments[2]) or pixels(*arguments))
    task = vsr_task(save_video(tmp_path / "long.mp4", counting(60)), memory_mb=14 * 3 * 32 * 48 / 2**20)
    train, seen = task.data("0").train, set()
    assert len(decoded) == 6
    for seed in range(6):
        decoded.clear()
        list(task.batches(train, 4, torch.Generator().manual_seed(seed)))
        assert 0 < len(decoded) <= 14
        seen.update(decoded)
    assert len(seen) > 14 and torch.equal(epoch(task)[1], epoch(task)[1])


def test_a_degraded_node_has_spoilt_training_targets_and_nothing_else(tmp_path):
    clean, spoilt = (vsr_task(save_frames(tmp_path, scene(20)), 2, degraded=nodes) for nodes in ([], 1))
    assert torch.equal(epoch(clean)[1], epoch(spoilt)[1])
    assert [torch.equal(*pair) for pair in zip(epoch(clean, node="1"), epoch(spoilt, node="1"), strict=True)] == [1, 0]
    assert torch.equal(clean.data("1").test[0][1], spoilt.data("1").test[0][1])
    with pytest.raises(InputError, match="there is no node 'x'"):
        vsr_task(tmp_path, degraded="0,x").data("0")


def test_test_crops_move_back_to_a_key_frame_but_never_out_of_their_part(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.tasks.vsr.samples.LONG_LEAD_IN", 0)
    task = vsr_task(save_video(tmp_path / "clip.mp4", counting(54)), test_crops=2)
    assert task.spans("0").test[0].numbers == range(43, 54)
    assert [numbers_of(to_bytes(target))[0] for _, target in task.data("0").test] == [45, 48]
