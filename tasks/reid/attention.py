"""The report's panel of where the model looks. It holds no picture of anybody."""

import io

import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from ...panels import Panel, Pictures, RunView, Table
from .regions import BANDS, PARTS

MAX_NODES, MAX_IMAGES = 8, 32
GRID = (20, 10)


def attention(model: nn.Module, images: Tensor) -> Tensor:
    """How strongly the features answer to each cell of a grid, as shares, averaged over the images."""
    images = images.float().requires_grad_()
    (slope,) = torch.autograd.grad(model(images).square().sum(), images)
    cells = functional.adaptive_avg_pool2d(slope.abs().sum(1), GRID)
    return (cells / cells.sum((1, 2), keepdim=True).clamp(min=1e-30)).mean(0)


def _png(shares: Tensor) -> bytes:
    file = io.BytesIO()
    colours = colormaps["magma"]((shares / shares.max().clamp(min=1e-30)).numpy(), bytes=True)
    height, width = (12 * cells for cells in GRID)
    heat = Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)
    heat.crop((0, 0, 3 * width, height)).save(file, "PNG")  # the clear margin keeps a page from showing it huge
    return file.getvalue()


def attention_panel(run: RunView, images: dict[str, Tensor]) -> Panel:
    model = run.model(run.finished_node())
    maps = {node: attention(model, own) for node, own in images.items()}
    bands = [slice(round(top * GRID[0]), round(bottom * GRID[0])) for _, top, _, bottom in BANDS]
    rows: list[list[str | float | None]] = [
        [node, *(float(shares[band].sum()) for band in bands)] for node, shares in maps.items()
    ]
    rows.append(["an even gaze", *(bottom - top for _, top, _, bottom in BANDS)])
    note = (
        f"How strongly the features of node {run.finished_node()}'s newest model answer to each place in the image, "
        f"averaged over up to {MAX_IMAGES} held-out images of each node. Brighter is stronger."
    )
    pictures = Pictures("By place", {f"node {node}": _png(shares) for node, shares in maps.items()})
    return Panel("Where the model looks", note, [pictures, Table("By horizontal band", ["node", *PARTS], rows)])
