import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image

from covey.errors import InputError
from covey.tasks.vsr.library import find_clips, find_footage
from covey.tasks.vsr.scaling import degrade, to_floats
from support.footage import counting, numbers_of, save_flat_colour, save_frames, save_video, scene


def whole(path):
    (clip,) = find_clips(str(path))
    return torch.stack(list(clip.read(range(clip.length))))


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"clip.{suffix}", "libx264") for suffix in ("mp4", "MOV", "mkv", "ts", "avi", "flv", "h264")),
        ("clip.webm", "libvpx"),
        ("clip.mpg", "mpeg1video"),
        ("http:clip 1.avi", "mpeg4"),
    ],
)
def test_any_frame_of_a_video_can_be_reached(tmp_path, name, codec):
    (clip,) = find_clips(str(save_video(tmp_path / name, counting(40), codec)))
    assert (clip.length, clip.size) == (40, (32, 48))
    for wanted in (range(40), [3, 4, 17, 39], [8], [23, 24]):
        assert numbers_of(clip.read(wanted)) == list(wanted)


def test_a_late_frame_is_reached_from_its_key_frame(tmp_path):
    (clip,) = find_clips(str(save_video(tmp_path / "clip.mp4", counting(40))))
    assert [clip.lead_in(number) for number in (0, 7, 8, 35)] == [0, 7, 0, 3]


@pytest.mark.parametrize("turn", [90, 180, -90])
def test_phone_video_is_set_upright(tmp_path, turn):
    plain = whole(save_video(tmp_path / "plain.mp4", scene(3)))
    assert torch.equal(whole(save_video(tmp_path / "phone.mp4", scene(3), turn=turn)), plain.rot90(turn // 90, (2, 3)))


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("axes", [[0, 1], [1, 0]])
def test_each_pixel_goes_where_the_display_matrix_takes_it(tmp_path, axes, signs):
    matrix = (np.eye(2, dtype=int) * signs)[axes]
    (a, b), (c, d) = (matrix << 16).tolist()
    plain = whole(save_video(tmp_path / "plain.mp4", scene(2)))
    shown = whole(save_video(tmp_path / "phone.mp4", scene(2), turn=[a, b, 0, c, d, 0, 0, 0, 1 << 30]))
    y, x = np.indices(plain.shape[2:]).reshape(2, -1)
    moved = np.column_stack([x, y]) @ matrix
    new_x, new_y = (moved - moved.min(0)).T
    assert torch.equal(shown[..., new_y, new_x], plain[..., y, x])


@pytest.mark.parametrize(
    ("size", "matrix", "tag"),
    [
        *((size, 709, 2) for size in [(720, 1280), (1280, 720), (536, 1280), (720, 960)]),
        *((size, 601, 2) for size in [(576, 720), (480, 854), (640, 360)]),
        ((720, 1280), 601, 6),
        ((48, 64), 709, 1),
    ],
)
def test_colours_follow_the_tag_and_without_one_the_size(tmp_path, size, matrix, tag):
    frames = whole(save_flat_colour(tmp_path / "clip.mp4", (200, 40, 90), size, matrix, tag))
    assert frames[1, :, 9, 9].tolist() == pytest.approx([200, 40, 90], abs=3)


@pytest.mark.parametrize("pixels", ["gray", "bgra", "yuv444p10le"])
def test_grey_alpha_and_deep_video_of_odd_size_is_rgb(tmp_path, pixels):
    frames = whole(save_video(tmp_path / "clip.mkv", counting(4, 33, 47), "ffv1", pixels))
    assert frames.shape == (4, 3, 33, 47) and numbers_of(frames) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "mode"), [("{}.png", "L"), ("Frame {}.PNG", "RGBA"), ("im{}.png", "LA"), ("take2_{}.JPG", "CMYK")]
)
def test_frames_of_any_mode_come_in_the_order_of_their_numbers(tmp_path, name, mode):
    save_frames(tmp_path, counting(12), name, mode)
    for litter in ("._0.png", "Thumbs.db", "notes.txt"):
        (tmp_path / litter).write_text("not a frame")
    assert numbers_of(whole(tmp_path)) == list(range(12))


def test_sixteen_bit_frames_are_scaled_and_turned_photos_set_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.full((20, 30), 100 * 257, np.uint16)).save(tmp_path / "0.png", exif=exif)
    assert torch.equal(whole(tmp_path), torch.full((1, 3, 30, 20), 100, dtype=torch.uint8))


def test_inputs_are_what_pillows_bicubic_makes_of_the_targets(tmp_path):
    frames = scene(1, 51, 66)
    (footage,) = find_footage(str(save_frames(tmp_path, frames)), [])
    ((low, high),) = footage.pairs([0])
    assert torch.equal(high, frames[0, :, :48, :64])
    expected = np.array(Image.fromarray(high.permute(1, 2, 0).numpy()).resize((16, 12), Image.Resampling.BICUBIC))
    assert np.abs(low.permute(1, 2, 0).numpy().astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("high", "low"),
    [
        ("train/train_sharp", "train/train_sharp_bicubic/X4"),
        ("Vid4/GT", "Vid4/BIx4"),
        ("HR", "lr"),
    ],
)
def test_given_inputs_are_paired_with_their_targets(tmp_path, high, low):
    for level, name in enumerate(("000", "001")):
        save_frames(tmp_path / high / name, scene(3))
        save_frames(tmp_path / low / name, counting(6, 12, 16)[3 * level :][:3])
    library = find_footage(str(tmp_path), [])
    assert [numbers_of(low for low, _ in footage.pairs(range(3))) for footage in library] == [[0, 1, 2], [3, 4, 5]]


def test_low_resolution_frames_on_their_own_are_targets(tmp_path):
    save_frames(tmp_path / "train_sharp_bicubic/X4/000", scene(3))
    (footage,) = find_footage(str(tmp_path), [])
    assert footage.low is None and footage.size == (48, 64)


def refusal(path):
    with pytest.raises(InputError) as caught:
        [list(footage.read(range(footage.high.length))) for footage in find_footage(str(path), [])]
    return str(caught.value)


@pytest.mark.parametrize(
    ("folder", "change", "words"),
    [
        ("lr/a", lambda low: low[:2], "has 2 frames"),
        ("lr/a", lambda low: low[..., :8], "must be 4 times"),
        ("lr/b", lambda low: low, "no high-resolution twin"),
    ],
)
def test_a_pair_that_does_not_match_is_named(tmp_path, folder, change, words):
    save_frames(tmp_path / "hr/a", scene(3))
    save_frames(tmp_path / folder, change(degrade(to_floats(scene(3)))))
    assert words in refusal(tmp_path) and folder in refusal(tmp_path)


def test_a_frame_of_another_size_or_a_broken_one_is_named(tmp_path):
    save_frames(tmp_path, scene(4))
    frame = tmp_path / "00000002.png"
    frame.write_bytes(frame.read_bytes()[:200])
    assert "00000002.png: not a readable image" in refusal(tmp_path)
    Image.new("RGB", (20, 30)).save(frame)
    assert "00000002.png is 20x30, but 00000000.png is 64x48" in refusal(tmp_path)


def test_a_video_that_changes_size_is_named(tmp_path):
    parts = [save_video(tmp_path / f"{side}.h264", counting(8, side, side)).read_bytes() for side in (32, 48)]
    (tmp_path / "both.h264").write_bytes(b"".join(parts))
    assert "both.h264: frame 9 is 48x48" in refusal(tmp_path / "both.h264")


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: b"<html>Not found</html>",
        lambda content: content[: len(content) // 2],
        lambda content: content[: len(content) // 2] + bytes(2000) + content[len(content) // 2 + 2000 :],
    ],
)
def test_a_corrupt_video_is_named(tmp_path, damage):
    video = save_video(tmp_path / "bad.mp4", scene(24), movflags="faststart")
    video.write_bytes(damage(video.read_bytes()))
    assert "bad.mp4: not a readable video" in refusal(tmp_path)


def test_a_file_with_only_sound_is_named(tmp_path):
    with av.open(str(save_video(tmp_path / "a.mp4", scene(3), sound="aac"))) as source:
        with av.open(str(tmp_path / "song.mp4"), "w") as target:
            track = target.add_stream_from_template(source.streams.audio[0])
            packet = next(source.demux(audio=0))
            packet.stream = track
            target.mux(packet)
        assert "song.mp4: not a readable video" in refusal(tmp_path)


def test_nothing_to_read_is_explained(tmp_path):
    assert "no such file" in refusal(tmp_path / "absent")
    assert "holds no videos" in refusal(tmp_path)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert "circle" in refusal(tmp_path)


def test_only_video_files_need_pyav(tmp_path, monkeypatch):
    video = save_video(tmp_path / "clip.mp4", scene(3))
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install '.[video]'" in refusal(video)
    assert len(whole(save_frames(tmp_path / "frames", scene(3)))) == 3
