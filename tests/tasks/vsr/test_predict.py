from fractions import Fraction

import av
import pytest
import torch
from PIL import Image

from covey.errors import InputError
from covey.tasks.vsr.library import find_clips
from covey.tasks.vsr.models import build_model
from covey.tasks.vsr.options import VsrOptions
from covey.tasks.vsr.scaling import bicubic, to_bytes, to_floats
from covey.tasks.vsr.streaming import upscale
from support.footage import CPU, counting, numbers_of, save_flat_colour, save_frames, save_video, scene, vsr_task


def upscaled(model, frames, **options):
    return torch.stack(list(upscale(model, frames, CPU, VsrOptions(**options)))).int()


def predict(source, out, model=None):
    task = vsr_task()
    return task.predict(model or task.model(), str(source), out, CPU, None)


def frames_of(path):
    (clip,) = find_clips(str(path))
    return torch.stack(list(clip.stream()))


@pytest.mark.parametrize("window", [1, 2, 5, 8])
@pytest.mark.parametrize("length", [1, 7, 8, 9, 21])
def test_each_frame_comes_out_once_from_a_full_window_and_little_is_read_ahead(window, length):
    read, lengths = [], set()

    def model(clips):
        lengths.add(clips.shape[1])
        return bicubic(clips)

    frames = (read.append(frame) or frame for frame in counting(length, 4, 4))
    given = [(*numbers_of([frame]), len(read)) for frame in upscale(model, frames, CPU, VsrOptions(window=window))]
    assert [number for number, _ in given] == list(range(length)) and lengths == {min(window, length)}
    assert all(count - number <= window + 1 for number, count in given)


def test_frames_at_the_edge_of_a_window_still_see_their_neighbours():
    def ahead(clips):
        return bicubic(clips.roll(-2, 1))

    assert numbers_of(upscaled(ahead, counting(30, 4, 4), window=8))[:28] == list(range(2, 30))


@pytest.mark.parametrize("size", [(97, 9), (9, 145), (100, 200), (5, 331)])
def test_tiles_cover_any_size_exactly(size):
    def model(clips):
        assert max(clips.shape[-2:]) <= 96
        return bicubic(clips)

    frames = scene(1, *size, grain=2)
    assert (upscaled(model, frames, tile=96) - to_bytes(bicubic(to_floats(frames)))).abs().max() <= 1


def test_tiles_leave_no_seam():
    torch.manual_seed(0)
    model = build_model("tiny")
    torch.nn.init.normal_(model.tail.weight, std=0.1)
    frames = scene(3, 24, 150)
    assert (upscaled(model, frames, tile=96) - upscaled(model, frames)).abs().max() <= 1


def test_a_model_that_sees_the_whole_tile_fades_from_one_to_the_next():
    def mean(clips):
        return bicubic(clips.mean(4, keepdim=True).expand_as(clips))

    row = upscaled(mean, torch.arange(144, dtype=torch.uint8).expand(1, 3, 4, -1), tile=96)[0, 0, 0]
    assert row[-1] - row[0] > 40 and row.diff().abs().max() <= 1


def times_of(path):
    with av.open(str(path)) as file:
        return [frame.time for frame in file.decode(video=0)]


def sound_of(path):
    with av.open(str(path)) as file:
        return b"".join(bytes(packet) for packet in file.demux(audio=0))


def test_a_phone_video_keeps_its_rate_sound_and_colours_and_comes_out_upright(tmp_path, capsys):
    frames = torch.tensor([200, 40, 90], dtype=torch.uint8).view(1, 3, 1, 1).expand(20, 3, 16, 24)
    source = save_video(tmp_path / "in.mov", frames, rate=Fraction(30000, 1001), sound="aac", turn=-90)
    out = tmp_path / "new" / "out.mp4"
    assert predict(source, out) == 20 and "frame 20/20" in capsys.readouterr().err
    result = frames_of(out)
    assert result.shape == (20, 3, 96, 64) and result[5, :, 9, 9].tolist() == pytest.approx([200, 40, 90], abs=4)
    assert find_clips(str(out))[0].rate == Fraction(30000, 1001) and times_of(out) == pytest.approx(times_of(source))
    assert sound_of(out) == sound_of(source) != b""


@pytest.mark.parametrize(("size", "matrix", "tag"), [((16, 1280), 709, 1), ((16, 320), 601, 6)])
def test_untagged_video_is_written_back_in_its_own_colours_and_tagged(tmp_path, size, matrix, tag):
    source = save_flat_colour(tmp_path / "in.mp4", (200, 40, 90), size, matrix)
    predict(source, tmp_path / "out.mp4")
    with av.open(str(source)) as given, av.open(str(tmp_path / "out.mp4")) as made:
        before, after = (next(file.decode(video=0)) for file in (given, made))
    assert after.colorspace == tag
    assert [bytes(plane)[0] for plane in after.planes] == pytest.approx([bytes(p)[0] for p in before.planes], abs=2)


def test_a_varying_frame_rate_is_kept(tmp_path):
    source = save_video(tmp_path / "in.mp4", counting(6, 16, 16), stamps=[0, 1, 2, 7, 8, 20])
    predict(source, tmp_path / "out.mkv")
    assert times_of(tmp_path / "out.mkv") == pytest.approx([0, 0.04, 0.08, 0.28, 0.32, 0.8])


@pytest.mark.parametrize(
    ("name", "sound", "out"),
    [
        ("in.mp4", "aac", "out.webm"),
        ("in.avi", "pcm_s16le", "out.MP4"),
        ("in.mov", "pcm_s16le", "out.webm"),
        ("in.mp4", "aac", "out.avi"),
        ("in.ts", "aac", "out.mp4"),
        ("in.mkv", "flac", "out.ts"),
    ],
)
def test_other_containers_get_the_frames_and_the_sound(tmp_path, name, sound, out):
    predict(save_video(tmp_path / name, counting(10, 16, 16), sound=sound), tmp_path / out)
    assert numbers_of(frames_of(tmp_path / out)) == list(range(10)) and find_clips(str(tmp_path / out))[0].rate == 25
    with av.open(str(tmp_path / out)) as file:
        assert sum(sound.samples for sound in file.decode(audio=0)) / 48000 == pytest.approx(0.4, abs=0.06)


def test_folders_come_back_in_their_layout(tmp_path):
    save_frames(tmp_path / "in/a", counting(11, 7, 9), "{}.jpg", "L")
    save_video(tmp_path / "in/b/clip.mp4", counting(2, 16, 16))
    assert predict(tmp_path / "in", tmp_path / "out") == 13
    assert numbers_of(frames_of(tmp_path / "out/a")) == list(range(11))
    assert Image.open(tmp_path / "out/a/10.png").size == (36, 28) and len(frames_of(tmp_path / "out/b/clip.mp4")) == 2
    assert predict(tmp_path / "in/a", tmp_path / "one") == len(list((tmp_path / "one").glob("*.png"))) == 11


@pytest.mark.parametrize(
    ("source", "out", "words"),
    [
        ("in.mp4", "out.csv", "comes back as a video"),
        ("frames", "out.mp4", "comes back as a folder"),
        ("frames", ".", "new or empty"),
        ("in.mp4", "in.mp4/out.mp4", "cannot be written"),
    ],
)
def test_a_wrong_destination_is_refused(tmp_path, source, out, words):
    save_video(tmp_path / "in.mp4", counting(2, 16, 16))
    save_frames(tmp_path / "frames", counting(2, 16, 16))
    with pytest.raises(InputError, match=words):
        predict(tmp_path / source, tmp_path / out)


def test_a_failure_leaves_no_half_of_a_result(tmp_path):
    source, model = save_video(tmp_path / "in.mp4", counting(2, 16, 16)), build_model("tiny")
    torch.nn.init.constant_(model.tail.weight, float("inf"))
    with pytest.raises(InputError, match="not finite"):
        predict(source, tmp_path / "out.mp4", model)
    assert list(tmp_path.iterdir()) == [source]
