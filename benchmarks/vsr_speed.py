"""What video costs in CPU time on one thread: the wavelet loss, feeding the trainer, and `predict` at two sizes.

python benchmarks/vsr_speed.py RUN VIDEO
"""

import argparse
import time
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import av
import torch

from covey.evaluation.trained import Trained
from covey.methods.fedvsr.wavelet import wavelet_loss
from covey.node.storage.run_folder import RunFolder
from covey.tasks.vsr.library import find_footage
from covey.tasks.vsr.samples import TrainingSet
from covey.tasks.vsr.splits import Span


def seconds(work, *arguments):
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def training(trained, video, repeats):
    task, model = trained.task, trained.model.train()
    (footage,) = find_footage(video, [])
    spans = [Span(footage, range(footage.high.length))]
    samples = TrainingSet(spans, task.options.model_copy(update={"memory_mb": 256}))
    generator, size = torch.Generator().manual_seed(0), task.defaults["batch_size"]
    batches = []
    feeding = seconds(lambda: [batches.extend(samples.batches(size, generator)) for _ in range(3)]) / len(batches)
    optimiser = torch.optim.Adam(model.parameters(), 0.0, foreach=True)

    def step(batch, with_wavelet):
        inputs, targets = batch
        outputs = model(inputs)
        loss = task.loss(outputs, targets)
        (loss + wavelet_loss(outputs, targets) if with_wavelet else loss).backward()
        optimiser.step()
        optimiser.zero_grad()

    pairs = [(seconds(step, batch, False), seconds(step, batch, True)) for batch in batches[:repeats]]
    plain = median(without for without, _ in pairs)
    print(f"a step takes {plain * 1000:.1f} ms, and the wavelet loss adds {median(b / a - 1 for a, b in pairs):.1%}")
    print(f"decoding and cropping its batch take {feeding * 1000:.1f} ms, with 256 MB for frames")


def shrunk(video, out, width, height, frames):
    with av.open(video) as source, av.open(str(out), "w") as target:
        stream = target.add_stream("libx264", 25, {"preset": "ultrafast"}, width=width, height=height)
        for number, frame in enumerate(islice(source.decode(video=0), frames)):
            frame = frame.reformat(width, height, "yuv420p")
            frame.pts, frame.time_base = number, 1 / stream.codec_context.framerate
            target.mux(stream.encode(frame))
        target.mux(stream.encode(None))


def predicting(trained, video, frames):
    with TemporaryDirectory() as folder:
        for width, height in ((160, 90), (480, 270)):
            small, large = Path(folder, "small.mp4"), Path(folder, "large.mp4")
            shrunk(video, small, width, height, frames)
            rate = frames / seconds(trained.predict, str(small), large)
            print(f"predict, {width}x{height} to {4 * width}x{4 * height}, file to file: {rate:.2f} frames a second")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("video")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--frames", type=int, default=28)
    args = parser.parse_args()
    torch.set_num_threads(1)
    trained = Trained.load(RunFolder.open(args.run))
    if args.steps:
        training(trained, args.video, args.steps)
    if args.frames:
        predicting(trained, args.video, args.frames)


if __name__ == "__main__":
    main()
