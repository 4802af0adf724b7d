from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch

from covey.errors import CoveyError
from covey.node.storage.state_files import read_state, write_state


def test_bytes_are_stored_once_at_their_own_size_and_keep_their_type(tmp_path):
    data = bytes(range(256)) * 1000
    view = memoryview(data)
    state = {"bytes": data, "views": (view, view, view[:7], view[9:12]), 3: [bytearray(b"ab"), b"", None]}
    write_state(tmp_path / "state", state)
    found = read_state(tmp_path / "state")
    assert found == state and found["views"][0] is found["views"][1]
    assert [type(found["bytes"]), type(found["views"][2]), type(found[3][0])] == [bytes, memoryview, bytearray]
    assert (tmp_path / "state").stat().st_size < len(data) + 2000


def test_a_changed_byte_is_noticed(tmp_path):
    write_state(path := tmp_path / "state", [torch.ones(3)])
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(ValueError, match="checksum"):
        read_state(path)


def test_what_needs_pickle_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(CoveyError, match="cannot hold a range"):
        write_state(tmp_path / "state", {"a": [range(3)]})
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*(quantiz|beta state)")
@pytest.mark.parametrize(
    "make",
    [
        lambda: [{1}, frozenset("a"), deque([1], 3), Counter("aab"), OrderedDict(b=1j), torch.Size([2]), torch.int8],
        lambda: [np.arange(6.0).reshape(2, 3).T, np.float32(2), np.zeros((0, 2), bool), torch.empty(0, 3)],
        lambda: [torch.eye(4).to_sparse(), torch.eye(4).to_sparse_csr(), torch.eye(4).to_sparse_bsc((2, 2))],
        lambda: torch.quantize_per_channel(torch.eye(2), torch.tensor([0.1, 0.5]), torch.arange(2), 0, torch.qint8),
    ],
)
def test_the_values_that_a_model_keeps_as_state_come_back_as_they_were(tmp_path, make):
    write_state(tmp_path / "state", make())
    assert repr(read_state(tmp_path / "state")) == repr(make())
