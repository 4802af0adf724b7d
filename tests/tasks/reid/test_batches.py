from collections import Counter
from itertools import islice

import pytest
import torch

from covey.errors import InputError
from covey.tasks.reid.batches import augment, draw_rows, follow
from support.crowds import market


def test_a_batch_holds_p_people_with_k_images_and_everyone_has_a_turn():
    by_person = list(torch.arange(22).split([1, 2, 4, 5, 7, 3]))
    owner = {row: person for person, rows in enumerate(by_person) for row in rows.tolist()}
    batches = [rows.tolist() for rows in islice(draw_rows(by_person, 3, 4, torch.Generator().manual_seed(0)), 2)]
    assert [sorted(Counter(map(owner.get, rows)).values()) for rows in batches] == [[4, 4, 4]] * 2
    distinct = Counter(map(owner.get, {*batches[0], *batches[1]}))
    assert [distinct[person] for person in range(6)] == [1, 2, 4, 4, 4, 3]


def test_regions_follow_the_flip_and_the_shift_and_about_half_the_images_are_erased():
    images = torch.zeros(200, 3, 128, 64, dtype=torch.uint8)
    images[:, :, 32:48, 8:24] = 255
    regions = torch.tensor([[8 / 64, 32 / 128, 24 / 64, 48 / 128], [0, 0, 0, 0]]).repeat(200, 1, 1)
    images, flipped, moves = augment(images, 0.5, torch.Generator().manual_seed(0))
    erased = ((images > 0) & (images < 255)).flatten(1).any(1)
    assert 80 < erased.sum() < 120 and 80 < flipped.sum() < 120 and len(moves.unique(dim=0)) > 50
    for image, (region, hidden) in zip(images[~erased], follow(regions, flipped, moves)[~erased], strict=True):
        down, across = image[0].nonzero().T
        found = torch.tensor([across.min() / 64, down.min() / 128, (across.max() + 1) / 64, (down.max() + 1) / 128])
        torch.testing.assert_close(region, found)
        assert torch.equal(hidden[:2], hidden[2:])


@pytest.mark.parametrize("size", [2, 7])
def test_a_batch_size_that_cannot_hold_whole_people_is_refused(tmp_path, load, size):
    with pytest.raises(InputError, match="batch_size: should hold two or more people with 2 images each"):
        load(market(tmp_path), batch_size=size)
