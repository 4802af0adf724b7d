"""Small seeded clips, as tensors, frame folders and video files, and federations that learn from them."""

from fractions import Fraction

import numpy as np
import torch
from PIL import Image

from covey.node.config.schema import Config
from covey.node.learning.experiment import build_task
from covey.tasks.vsr.scaling import resize, to_bytes
from support.federation import Federation

CPU = torch.device("cpu")
SMALL = {"frames": 3, "crop": 32, "crops": 4, "test_crops": 1}


def scene(length=12, height=48, width=64, seed=0, grain=3):
    """A texture that pans by one pixel a frame, down and to the right, as bytes."""
    noise = torch.rand(1, 3, (height + length) // grain, (width + length) // grain, generator=torch.manual_seed(seed))
    texture = to_bytes(resize(0.8 * noise[:, :1] + 0.2 * noise, height + length, width + length))[0]
    return torch.stack([texture[:, at : at + height, at : at + width] for at in range(length)])


def counting(length, height=32, width=48):
    """Flat frames, whose level is four times their number."""
    return (4 * torch.arange(length, dtype=torch.uint8)).view(-1, 1, 1, 1).expand(-1, 3, height, width)


def numbers_of(frames):
    return [round(float(frame.float().mean()) / 4) for frame in frames]


def save_frames(folder, frames, name="{:08d}.png", mode="RGB"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame.permute(1, 2, 0).numpy()).convert(mode).save(folder / name.format(number))
    return folder


def save_video(path, frames, codec="libx264", pixels="yuv420p", rate=25, stamps=None, sound=None, turn=0, **muxing):
    """`turn` is in degrees anticlockwise, or is a whole display matrix."""
    import av  # tests on frames alone run without it

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=muxing) as file:
        options = {"g": "8", "bf": "2", "crf": "10", "qmax": "2" if "mpeg" in codec else "20", "sc_threshold": "0"}
        stream = file.add_stream(codec, rate, options, height=frames.shape[2], width=frames.shape[3], pix_fmt=pixels)
        stream.codec_context.thread_count = 1
        if isinstance(turn, list):
            stream.set_display_matrix(turn)
        elif turn:
            stream.set_display_rotation(turn)
        if sound:
            track = file.add_stream(sound, 48000, layout="mono")
            tone = (8000 * np.sin(np.arange(int(48000 * len(frames) / rate)) / 20)).astype(np.int16)
            samples = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
            samples.sample_rate, samples.pts = 48000, 0
            file.mux([*track.encode(samples), *track.encode(None)])
        for stamp, content in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(content.permute(1, 2, 0).contiguous().numpy(), "rgb24")
            frame.pts, frame.time_base = stamp, 1 / Fraction(rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


def save_flat_colour(path, colour, size, matrix, tag=2):
    """Two frames whose YUV is worked out here, with BT.601's or BT.709's matrix. Tag 2 is none."""
    import av

    (red, green, blue), (kr, kb) = np.array(colour) / 255, {601: (0.299, 0.114), 709: (0.2126, 0.0722)}[matrix]
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    levels = [16 + 219 * luma, 128 + 112 * (blue - luma) / (1 - kb), 128 + 112 * (red - luma) / (1 - kr)]
    planes = np.round(levels).astype(np.uint8).repeat(size[0] * size[1] // np.array([1, 4, 4])).reshape(-1, size[1])
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 25, {"qp": "0", "preset": "ultrafast"}, height=size[0], width=size[1])
        stream.codec_context.thread_count, stream.codec_context.colorspace = 1, tag
        for _ in range(2):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        file.mux(stream.encode(None))
    return path


def vsr_task(data="unused", nodes=1, split=None, model="tiny", **options):
    config = Config(task="vsr", data=str(data), split=split, model=model, tables={"vsr": SMALL | options})
    return build_task(config, [str(node) for node in range(nodes)])


def video_federation(folder, method, settings=None, options=None, **run):
    """Three nodes, each with a clip of its own."""
    for node in range(3):
        save_frames(folder / str(node), scene(seed=node))
    tables = {method: settings or {}, "vsr": SMALL | (options or {})}
    run = {"nodes": 3, "rounds": 2, "model": "tiny", "mode": "leader"} | run
    return Federation(task="vsr", method=method, data=str(folder / "{node}"), tables=tables, **run)
