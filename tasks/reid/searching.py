"""Scores a model on a site's queries, or lists the nearest gallery images for each."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...settings import SettingError
from ..common.scoring.csv_columns import write_columns
from .layouts import Shot, images_in, place_of
from .options import ReidOptions
from .people import People
from .ranking import Seen, nearest, retrieval_scores

PIXELS_AT_ONCE = {"cpu": 2**18, "cuda": 2**22}
BATCHES_AT_ONCE = {"cpu": 1, "cuda": 16}
"""How many of the run's batches are embedded at once. A GPU needs large ones, and scoring keeps no activations."""


@torch.no_grad()
def embed(model: nn.Module, people: People, device: torch.device, normalise: bool, batch_size: int) -> Tensor:
    """Return the features of each image, on the device. An image that is listed twice is embedded once."""
    first_rows: dict[str, int] = {}
    sources = torch.tensor([first_rows.setdefault(shot.name, row) for row, shot in enumerate(people.shots)])
    rows, places = sources.unique(return_inverse=True)
    size = max(1, PIXELS_AT_ONCE[device.type] // (people.shape[1] * people.shape[2]))
    size = min(size, batch_size * BATCHES_AT_ONCE[device.type])
    features = torch.cat([model(images.to(device)).float() for images in people.in_order(rows, size)])
    features = features if len(rows) == len(people) else features[places]
    return nn.functional.normalize(features, out=features) if normalise else features


def check_answerable(people: People) -> People:
    cameras: dict[int, set[int]] = {}
    entries = list(zip(people.identities.tolist(), people.cameras.tolist(), people.is_query.tolist(), strict=True))
    for person, camera, is_query in entries:
        if not is_query:
            cameras.setdefault(person, set()).add(camera)
    if not any(is_query and cameras.get(person, set()) - {camera} for person, camera, is_query in entries):
        raise InputError(
            f"{people.folder}: no query has a valid match, which is a gallery image of its person from another camera"
        )
    if len(cameras) < 2:
        raise InputError(f"{people.folder}: its gallery has only one identity, so any model would score in full")
    return people


def score(
    model: nn.Module, people: People, device: torch.device, options: ReidOptions, batch_size: int
) -> dict[str, float]:
    """Return the mean average precision and the rank accuracies of the queries among the gallery."""
    features = embed(model, people, device, options.normalise, batch_size)
    queries, gallery = (
        Seen(features[rows], people.identities[rows], people.cameras[rows])
        for rows in (people.is_query, ~people.is_query)
    )
    del features
    return retrieval_scores(queries, gallery)


def _unlabelled(path: Path, part: str | None, options: ReidOptions) -> People:
    folder, names = (path.parent, [path.name]) if path.is_file() else (path, images_in(path))
    shots = [Shot(name, None, None, None) for name in names if part in (None, place_of(name)[1])]
    if not shots:
        raise SettingError("reid.gallery", f"{path} has no {part} folder; add --set reid.gallery=FOLDER")
    return People(folder, shots, options.shape)


def write_rankings(
    model: nn.Module, source: Path, out: Path, device: torch.device, options: ReidOptions, batch_size: int
) -> int:
    """Write each query's nearest gallery images, from any camera, and return the number of queries."""
    queries = _unlabelled(source, None if options.gallery else "query", options)
    gallery = _unlabelled(Path(options.gallery or source).expanduser(), None if options.gallery else "gallery", options)
    wanted, known = (embed(model, people, device, options.normalise, batch_size) for people in (queries, gallery))
    distances, rows = nearest(wanted, known, options.top)
    count = rows.shape[1]
    columns = {
        "query": [shot.name for shot in queries.shots for _ in range(count)],
        "rank": [*range(1, count + 1)] * len(queries),
        "gallery": [gallery.shots[row].name for row in rows.flatten().tolist()],
        "distance": [f"{distance:.6g}" for distance in distances.flatten().tolist()],
    }
    write_columns(out, dict(columns))
    return len(queries)
