"""Tensors in an outcome's carried state."""

import gc
import json
from dataclasses import replace

import pytest
import torch

from covey.methods.fedavg import FedAvg
from covey.node.learning.carried import TENSOR, decode_carried, encode_carried
from covey.node.learning.metadata import OutcomeMetadata, read_metadata, read_tensor_bytes, write_metadata
from covey.node.learning.worker import Worker
from covey.node.storage.keys import SecretKey
from covey.protocol.effects import Adopt, Blob
from covey.protocol.messages import Offer
from covey.protocol.transfer import ATTACHMENT
from support.toys import toy


def written(carried):
    text, tensor_bytes = encode_carried(carried)
    return write_metadata(OutcomeMetadata(text), tensor_bytes)


def read(metadata):
    return decode_carried(read_metadata(metadata, OutcomeMetadata).carried, read_tensor_bytes(metadata))


def carrying(monkeypatch, carried_by, combine=FedAvg.combine):
    """Return a federation under a leader whose outcomes carry `carried_by(site)`."""
    monkeypatch.setattr(
        FedAvg, "combine", lambda self, site, updates: replace(combine(self, site, updates), carried=carried_by(site))
    )
    return toy("fedavg", mode="leader", nodes=2, epochs=1)


def test_tensors_of_any_type_shape_and_strides_come_back_among_json_values():
    grid = torch.arange(12.0).view(3, 4)
    dtypes = torch.bool, torch.int8, torch.uint16, torch.long, torch.half, torch.bfloat16, torch.double, torch.cfloat
    views = grid.T, grid[:, 1], grid[:1, 2], grid[0, :1].expand(5), grid[1, 1], grid[:0], (grid * 1j).conj()
    tensors = [*(grid.to(dtype) for dtype in (*dtypes, torch.float8_e4m3fn)), *views, torch.full([3], 3e38)]
    plain = {"text": "é", "none": None, "best": float("inf"), "rows": [[1, 2.5], {}]}
    back = read(written({"deep": [{"tensors": tensors}], "plain": plain, "learnt": torch.nn.Parameter(grid)}))
    gc.collect()  # only the tensors now keep the bytes alive
    torch.testing.assert_close(back["deep"][0]["tensors"], tensors, rtol=0, atol=0)
    assert back["plain"] == plain and torch.equal(back["learnt"], grid) and not back["learnt"].requires_grad


def test_metadata_with_carried_state_as_plain_json_is_read():
    assert read({"carried": '{"count":[1,2]}', "counted": {}, "feedback": {}}) == {"count": [1, 2]}


def test_each_node_and_its_snapshot_hold_a_large_state_as_views_of_the_bytes_that_were_sent(monkeypatch):
    large = torch.rand(5_000_000)
    federation = carrying(monkeypatch, lambda site: {"large": large}).step()
    sent = read(federation.received["0"].metadata)["large"]
    assert torch.equal(sent, large)
    for name, adopted in federation.adopted.items():
        for carried in (federation.site(name).carried, adopted.snapshot.private["carried"]):
            assert carried["large"].data_ptr() == sent.data_ptr()


def test_combine_may_change_the_tensors_in_place_and_a_round_without_updates_keeps_them(monkeypatch):
    federation = carrying(monkeypatch, lambda site: {"n": site.carried.get("n", torch.zeros(2)).add_(1)}).step()
    sent, snapshot = federation.received["0"], federation.adopted["0"].snapshot
    federation.step().step(arriving="").restart().step()
    assert federation.site("1").carried["n"].tolist() == [3, 3]
    assert read(sent.metadata)["n"].tolist() == snapshot.private["carried"]["n"].tolist() == [1, 1]


def test_a_leader_does_not_send_state_that_is_not_finite(monkeypatch):
    federation = carrying(monkeypatch, lambda site: {"m": 1 / torch.tensor([2.0 - site.round])}).step()
    start = federation.site("1").start
    federation.step()
    assert federation.drops == [("0", 2, "a tensor in its carried state is not finite")]
    assert federation.site("1").carried["m"].tolist() == [1] and federation.site("1").start.buffer == start.buffer


def claiming(dtype, shape, size=64):
    text = json.dumps({"m": {TENSOR: [dtype, shape]}})
    return write_metadata(OutcomeMetadata(text), [memoryview(bytes(size))])


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        (written({"m": [torch.tensor([1, torch.nan])]}), "not finite"),
        (written({"m": torch.tensor([complex(0, torch.inf)])}), "not finite"),
        (claiming("torch.float32", [17]), "malformed"),
        (claiming("torch.float32", [-1]), "malformed"),
        (claiming("torch.float32", [2**40, 2**40]), "malformed"),
        (claiming("torch.float32", [0, 2**70]), "malformed"),
        (claiming("torch.float32", "4"), "malformed"),
        (claiming("torch.qint8", [4]), "malformed"),
        (claiming("torch.float32", [4], 128), "belong to no tensor"),
        ({ATTACHMENT: claiming("torch.float32", [4])[ATTACHMENT][:20]}, "malformed"),
        ({"carried": "[" * 100_000}, "malformed"),
    ],
)
def test_a_peers_bad_state_is_dropped_with_the_reason_and_the_node_keeps_its_own(metadata, reason):
    learner, drops = toy("fedavg", task="Point", mode="leader", nodes=2).learners["0"], []
    start, learner.site.carried = learner.site.start, {"own": 1}
    worker = Worker(learner, SecretKey(), lambda: None, lambda *drop: drops.append(drop))
    worker.adopt(Adopt(Blob(Offer(1, 1, start.layout.size), start.clone().buffer, metadata), 7, "1"))
    assert len(drops) == 1 and reason in drops[0][2]
    assert learner.site.weights is start and learner.site.carried == {"own": 1}
