"""The task's panels in the report."""

import io
from collections.abc import Iterator

import torch
from PIL import Image
from torch import Tensor

from ...panels import Lines, Panel, Pictures, RunView
from .options import VsrOptions
from .scaling import bicubic, to_bytes
from .scores import frame_scores
from .streaming import run_model

MAX_ROWS = 6


def gain_panel(run: RunView) -> Panel:
    def gain(metrics: dict[str, float | None]) -> float | None:
        own, plain = metrics.get("psnr_y"), metrics.get("bicubic_psnr_y")
        return None if own is None or plain is None else own - plain

    series = {name: {event["round"]: gain(event["metrics"]) for event in events} for name, events in run.rounds.items()}
    lines = Lines("Luma PSNR over bicubic, in dB", series, ("bicubic", 0.0))
    return Panel("Gain over bicubic", "On crops of each node's held-out video.", [lines])


def _png(frame: Tensor) -> bytes:
    file = io.BytesIO()
    Image.fromarray(to_bytes(frame).permute(1, 2, 0).numpy()).save(file, "PNG")
    return file.getvalue()


def _rows(run: RunView, options: VsrOptions) -> Iterator[Pictures]:
    model = run.model(run.finished_node())
    for node in list(run.rounds)[:MAX_ROWS]:
        inputs, targets = max(run.data(node).test, key=lambda pair: float((bicubic(pair[0]) - pair[1]).abs().mean()))
        middle = len(inputs) // 2
        versions = {"bicubic": bicubic(inputs), "model": run_model(model, inputs, torch.device("cpu"), options)}
        pictures = {"input": _png(inputs[middle])}
        for name, frames in versions.items():
            scores = frame_scores(to_bytes(frames[middle]), to_bytes(targets[middle]))
            pictures[f"{name}, {scores['psnr_y']:.2f} dB"] = _png(frames[middle])
        yield Pictures(f"Node {node}", pictures | {"original": _png(targets[middle])})


def crops_panel(run: RunView, options: VsrOptions) -> Panel:
    note = (
        f"Node {run.finished_node()}'s newest model on the held-out crop of each node that bicubic gets most wrong, "
        "with luma PSNR. These pictures come from the nodes' own video: mind who gets this page."
    )
    return Panel("Crops", note, list(_rows(run, options)))
