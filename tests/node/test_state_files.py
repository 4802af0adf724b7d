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
