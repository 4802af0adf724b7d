import math

import pytest
import torch

from covey.tasks.reid import ranking
from covey.tasks.reid.losses import triplet_loss
from covey.tasks.reid.ranking import Seen, nearest, retrieval_scores


def seen(*rows):
    places, people, cameras = zip(*rows, strict=True)
    return Seen(torch.tensor(places, dtype=torch.float32)[:, None], torch.tensor(people), torch.tensor(cameras))


def test_the_worked_example():
    first = [(1, 0, 1), (2, 1, 2), (3, 0, 2), (4, 2, 1), (5, 0, 3)]
    second = [(101, 3, 2), (102, 4, 2), (103, 3, 2)]
    gallery = seen(*first, *second)
    assert retrieval_scores(seen((0, 0, 1)), gallery)["map"] == pytest.approx(0.5)
    assert retrieval_scores(seen((100, 3, 1)), gallery)["map"] == pytest.approx(0.833333, abs=1e-6)
    both = retrieval_scores(seen((0, 0, 1), (100, 3, 1), (50, 9, 1)), gallery)
    assert both == pytest.approx({"map": 0.666667, "rank1": 0.5, "rank5": 1.0, "rank10": 1.0}, abs=1e-6)


def naive_order(query, gallery):
    return sorted(range(len(gallery)), key=lambda row: (float((query.double() - gallery[row]).square().sum()), row))


def naive_scores(queries, gallery):
    precisions, firsts = [], []
    for query, person, camera in zip(*queries, strict=True):
        order = naive_order(query, gallery.features)
        kept = [row for row in order if gallery.identities[row] != person or gallery.cameras[row] != camera]
        if hits := [place for place, row in enumerate(kept, 1) if gallery.identities[row] == person]:
            precisions.append(sum(count / place for count, place in enumerate(hits, 1)) / len(hits))
            firsts.append(hits[0])
    cmc = {f"rank{rank}": sum(first <= rank for first in firsts) / len(firsts) for rank in (1, 5, 10)}
    return {"map": sum(precisions) / len(precisions), **cmc}


@pytest.mark.parametrize("seed", range(24))
def test_scores_and_rankings_agree_with_a_naive_reference_with_and_without_ties(seed, monkeypatch):
    monkeypatch.setattr(ranking, "DISTANCES_AT_ONCE", 200)
    torch.manual_seed(seed)
    spread = (1, 2, 4, 300)[seed % 4]
    queries, gallery = (
        Seen(torch.randint(spread, (rows, 3)).float(), torch.randint(lowest, 9, (rows,)), torch.randint(3, (rows,)))
        for rows, lowest in ((11, 0), (50, -1))
    )
    assert retrieval_scores(queries, gallery) == pytest.approx(naive_scores(queries, gallery))
    distances, rows = nearest(queries.features, gallery.features, 7)
    assert rows.tolist() == [naive_order(query, gallery.features)[:7] for query in queries.features]
    torch.testing.assert_close(distances, (queries.features[:, None] - gallery.features[rows]).norm(dim=2))


def test_features_that_are_not_finite_score_nan_and_not_well():
    assert all(map(math.isnan, retrieval_scores(seen((0, 0, 1)), seen((math.nan, 0, 2), (1, 1, 2))).values()))


def test_the_distance_matrix_is_never_held_whole():
    blocks = ranking.squared_distances(torch.zeros(11_659, 1), torch.zeros(82_161, 1))
    assert next(blocks).numel() <= ranking.DISTANCES_AT_ONCE


def test_the_triplet_loss_of_the_worked_example_and_of_degenerate_batches():
    features = torch.tensor([[0], [1], [1.2], [3]], requires_grad=True)
    assert triplet_loss(features, torch.tensor([0, 0, 1, 1]), 0.5).item() == pytest.approx(1.0)
    assert triplet_loss(features, torch.zeros(4), 0.5) == 0
    for people in (torch.zeros(4), torch.tensor([0, 0, 1, 1])):
        assert torch.autograd.grad(triplet_loss(0 * features, people, 0.5), features)[0].isfinite().all()
