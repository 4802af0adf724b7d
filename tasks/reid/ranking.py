"""Ranks a gallery by Euclidean distance, a few queries at a time, and scores that by the Market-1501 protocol."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

RANKS = (1, 5, 10)
DISTANCES_AT_ONCE = 2**23


class Seen(NamedTuple):
    """A row for each image."""

    features: Tensor
    identities: Tensor
    cameras: Tensor


def squared_distances(queries: Tensor, gallery: Tensor) -> Iterator[Tensor]:
    """Rows of the matrix from queries to gallery, which is never held whole."""
    lengths = torch.cat([block.square().sum(1) for block in gallery.split(4096)])
    for block in queries.split(max(1, DISTANCES_AT_ONCE // len(gallery))):
        yield torch.addmm(lengths, block, gallery.T, alpha=-2).add_(block.square().sum(1, keepdim=True)).cpu()


def nearest(queries: Tensor, gallery: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each query's distances to its `count` nearest gallery images, and their rows. The lower row wins a tie."""
    distances, rows = [], []
    for block in squared_distances(queries, gallery):
        for row, limit in zip(block, block.topk(min(count, len(gallery)), largest=False).values[:, -1], strict=True):
            near = (row <= limit).nonzero()[:, 0]
            rows.append(near[row[near].argsort(stable=True)[:count]])
            distances.append(row[rows[-1]].clamp(min=0).sqrt())
    return torch.stack(distances), torch.stack(rows)


def _places(distances: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """The matches' places in the ranking, from 1. Only what is nearer than the farthest match needs sorting."""
    own = distances[matches]
    rivals = np.sort(distances[distances <= own.max()])
    places = np.searchsorted(rivals, own)
    for tied in np.flatnonzero(np.searchsorted(rivals, own, "right") - places > 1):
        places[tied] += np.count_nonzero(distances[: matches[tied]] == own[tied])
    return np.sort(places + 1)


def retrieval_scores(queries: Seen, gallery: Seen) -> dict[str, float]:
    """mAP and CMC over the queries that another camera's image can answer. There must be one."""
    if not math.isfinite(queries.features.sum() + gallery.features.sum()):
        return dict.fromkeys(["map", *(f"rank{rank}" for rank in RANKS)], math.nan)
    identities, cameras = gallery.identities.numpy(), gallery.cameras.numpy()
    rows = (row for block in squared_distances(queries.features, gallery.features) for row in block.numpy())
    precisions, firsts = [], []
    for distances, person, camera in zip(rows, queries.identities.tolist(), queries.cameras.tolist(), strict=True):
        own = np.flatnonzero(identities == person)
        same_camera = cameras[own] == camera
        if not same_camera.all():
            distances[own[same_camera]] = np.inf
            places = _places(distances, own[~same_camera])
            precisions.append((np.arange(1, len(places) + 1) / places).mean())
            firsts.append(places[0])
    cmc = {f"rank{rank}": float((np.array(firsts) <= rank).mean()) for rank in RANKS}
    return {"map": float(np.mean(precisions)), **cmc}
