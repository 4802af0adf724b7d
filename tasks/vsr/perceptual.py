"""VMAF and LPIPS, from the libraries that define them. Both take frames of bytes."""

import gc
import json
import sys
import warnings
from contextlib import redirect_stdout
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import torch
from torch import Tensor

from ...errors import InputError, missing_extra
from .clips import describe
from .library import Footage
from .scaling import to_floats
from .video import import_av

VMAF_MIN_SIDE = 32


class Vmaf:
    """One clip's VMAF 0.6.1, by the libvmaf inside PyAV."""

    def __init__(self, footage: Footage) -> None:
        self._av = import_av("VMAF", "vmaf")
        if "libvmaf" not in self._av.filter.filters_available:
            raise InputError("this PyAV was built without libvmaf; install its wheel: pip install -U av")
        if min(footage.size) < VMAF_MIN_SIDE:
            raise InputError(
                f"{footage.high.path} is {describe(footage.size)}; VMAF needs {VMAF_MIN_SIDE} pixels a side"
            )
        self._size, self._count = footage.size, 0

    def __enter__(self) -> Self:
        self._folder = TemporaryDirectory()
        self._log = Path(self._folder.name, "vmaf.json")
        graph = self._graph = self._av.filter.Graph()
        meter = graph.add("libvmaf", log_path=str(self._log), log_fmt="json")
        height, width = self._size
        self._inputs = [graph.add_buffer(None, width, height, "yuv420p", time_base=Fraction(1, 25)) for _ in range(2)]
        for place, source in enumerate(self._inputs):
            source.link_to(meter, 0, place)
        meter.link_to(graph.add("buffersink"))
        graph.configure()
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def _drain(self) -> None:
        try:
            while True:
                self._graph.vpull()
        except (BlockingIOError, EOFError):
            return

    def add(self, output: Tensor, target: Tensor) -> None:
        for source, pixels in zip(self._inputs, (output, target), strict=True):
            frame = self._av.VideoFrame.from_ndarray(pixels.permute(1, 2, 0).contiguous().numpy(), "rgb24")
            frame = frame.reformat(format="yuv420p")
            frame.pts, frame.time_base = self._count, Fraction(1, 25)
            source.push(frame)
        self._count += 1
        self._drain()

    def mean(self) -> float:
        for place in range(2):
            self._inputs[place].push(None)
        self._drain()
        del self._inputs, self._graph  # the log is written when the graph is freed
        gc.collect()
        return float(json.loads(self._log.read_text())["pooled_metrics"]["vmaf"]["mean"])


class Lpips:
    def __init__(self, network: str, device: torch.device) -> None:
        try:
            import lpips
        except ImportError:
            raise missing_extra("LPIPS", "lpips") from None
        except RuntimeError as error:
            raise InputError(f"LPIPS needs a torchvision that was built for this torch ({error})") from None
        try:
            with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
                self._network = lpips.LPIPS(net=network, verbose=False).to(device)
        except OSError as error:
            raise InputError(
                f"LPIPS cannot download torchvision's {network} weights ({error}); "
                f"put the file in {torch.hub.get_dir()}/checkpoints"
            ) from None
        self._device = device

    @torch.no_grad()
    def __call__(self, output: Tensor, target: Tensor) -> float:
        frames = (to_floats(frame[None].to(self._device)) for frame in (output, target))
        return float(self._network(*frames, normalize=True))
