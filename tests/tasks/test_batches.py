from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from covey.tasks.common.batching.batches import batch_length, to_device, with_targets
from covey.tasks.common.batching.logits import class_rows
from covey.tasks.common.batching.nests import leaves
from covey.tasks.common.scoring.gathering import gather

Pair = namedtuple("Pair", "inputs targets")
ones, META = torch.ones, torch.device("meta")


@dataclass(frozen=True)
class Fields:
    x: object
    y: object


class Graphs:
    num_graphs, device = 5, None

    def to(self, device):
        self.device = device
        return self


@pytest.mark.parametrize(
    "batch",
    [
        (ones(5, 3), ones(5)),
        (ones(9, 5, 3), ones(5)),
        (ones(9, 5, 3), ones(5, 1)),
        (ones(9, 5, 3), ones(5), ones(5)),
        (ones(5, 3, 8, 8), ones(17, 6)),
        ([ones(5, 3), ones(5, 2)], [ones(5), ones(5)]),
        {"positions": ones(9), "tokens": ones(5, 9), "mask": ones(5, 9), "y": ones(5)},
        {"scale": ones(()), "edges": ones(2, 30), "labels": ones(5)},
        {"texts": list("abcde")},
        ([ones(3, side, 4) for side in range(1, 6)], [{"boxes": ones(2, 4)}] * 5),
        [{"image": ones(3, 4, 4)}] * 5,
        (pack_sequence([ones(4 - row // 2) for row in range(5)]), ones(16)),
        Fields(ones(5, 2), None),
        Graphs(),
        ones(5, 2),
    ],
)
def test_a_batch_of_five_samples_has_that_length(batch):
    assert batch_length(batch) == 5


def test_every_tensor_of_a_batch_moves_to_the_device_and_its_containers_keep_their_types():
    graphs = Graphs()
    batch = Pair(UserDict(a=Fields(ones(2), [ones(1), "name"]), b=pack_sequence([ones(2)])), ({"c": ones(2)}, graphs))
    moved = to_device(batch, META)
    assert (type(moved), type(moved.inputs), type(moved.inputs["a"])) == (Pair, UserDict, Fields)
    assert [leaf.device for leaf in leaves(moved) if isinstance(leaf, torch.Tensor)] == [META] * 3
    assert (moved.inputs["b"].data.device, graphs.device, moved.inputs["a"].y[1]) == (META, META, "name")
    assert not batch.inputs["a"].x.is_meta


def test_changing_the_targets_keeps_the_form_of_the_batch():
    assert with_targets(Pair(ones(1), {"y": ones(1)}), torch.neg) == Pair(ones(1), {"y": -ones(1)})
    changed = with_targets(UserDict(x=ones(1), labels=ones(1)), torch.neg)
    assert type(changed) is UserDict and changed == {"x": ones(1), "labels": -ones(1)}


def test_gathering_joins_each_tensor_along_the_dimension_of_its_samples():
    pieces = [(ones(count, 2), ones(7, count), torch.tensor(float(count)), ["a"] * count) for count in (4, 1)]
    table, time_first, scalar, names = gather(pieces, [4, 1])
    assert (table.shape, time_first.shape, float(scalar), names) == ((5, 2), (7, 5), pytest.approx(3.4), ["a"] * 5)
    assert gather([ones(2, 3), ones(3)], [2, 1]).shape == (3, 3)  # a model that squeezes
    assert gather([ones(1, 1).long(), ones(1, 2).long()], [1, 1]).tolist() == [[1, -100], [1, 1]]
    assert [each.shape for each in gather([(ones(2, 3), ones(2))] * 2, [2, 2])] == [(4, 3), (4,)]


LOGITS = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
CLASSES = torch.arange(40).view(2, 4, 5) % 3
TABLE, COLUMN = LOGITS[0, 0, :, :3], CLASSES[0, :, 0]


@pytest.mark.parametrize(
    ("outputs", "targets"),
    [
        (TABLE, COLUMN),
        (TABLE, COLUMN.int()),
        (TABLE, COLUMN[:, None]),
        ((TABLE, None), COLUMN),
        ({"logits": TABLE}, COLUMN.float()),
    ],
)
def test_a_table_of_logits_is_found_in_the_outputs(outputs, targets):
    logits, classes = class_rows(outputs, targets)
    assert logits.equal(TABLE) and classes.equal(COLUMN) and classes.dtype == torch.int64


@pytest.mark.parametrize("ignored", [-100, 255])
def test_dense_and_token_logits_give_the_cross_entropy_that_torch_does(ignored):
    classes = CLASSES.where(CLASSES != 1, ignored)
    expected = torch.nn.functional.cross_entropy(LOGITS, classes, ignore_index=ignored)
    tokens = LOGITS.flatten(2).transpose(1, 2), classes.flatten(1)
    for outputs, targets in ((LOGITS, classes), (LOGITS, classes[:, None]), tokens, (tokens[0], classes.flatten())):
        assert torch.nn.functional.cross_entropy(*class_rows(outputs, targets)) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(40,), (40, 1), (2, 1, 4, 5)])
def test_one_logit_is_two_classes(shape):
    logits, targets = LOGITS[:, 0].reshape(shape), (CLASSES > 0).float().reshape(shape)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets)
    assert torch.nn.functional.cross_entropy(*class_rows(logits, targets)) == pytest.approx(expected)


def test_multi_label_soft_and_several_targets_have_no_class_rows():
    kinds = [(TABLE, (TABLE > 0).long()), (TABLE, TABLE.softmax(1)), (TABLE[:, 0], COLUMN / 2), (TABLE, [COLUMN] * 2)]
    assert [class_rows(*kind) for kind in kinds] == [None] * 4
