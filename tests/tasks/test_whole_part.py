"""What scoring makes of batches that differ in size, or whose targets are nests."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_sequence, unpack_sequence
from torch.utils.data import DataLoader

from covey.errors import InputError
from covey.tasks.common.batching.nests import leaves
from support.batch_tasks import Table, Tagger, rows
from support.task_tools import CPU, build, predicted


def padded(value, dtype=torch.long, side="right"):
    return lambda tags: pad_sequence([each.to(dtype) for each in tags], True, value, side)


def tagger(make_targets, side="right", order=list, size=8, **members):
    """Return a tagger, its model, and a list of what its `metrics` was given."""
    seen = []

    def collate(self, samples):
        tokens, tags = zip(*order(samples), strict=True)
        return padded(0, side=side)(tokens), make_targets(tags)

    defaults = {"classifies": False, "collate": collate, "loss": lambda self, outputs, targets: outputs.mean()}
    return *build(Tagger, size, **defaults | members, metrics=lambda self, *pair: seen.append(pair) or {}), seen


def with_mask(tags):
    return {"y": padded(0)(tags), "pad": padded(-1)(tags) < 0}


def time_first(self, model, batch):
    return model(batch[0]).mean(), model(batch[0]).transpose(0, 1), batch[1].T


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    ("make_targets", "members"),
    [
        (with_mask, {}),
        (padded(math.nan, torch.float32), {}),
        (lambda tags: (padded(255, torch.uint8)(tags), padded(-1, torch.bfloat16)(tags)), {}),
        (padded(7, side="left"), {"side": "left"}),
        (padded(7), {"run_batch": time_first}),
    ],
)
def test_metrics_see_the_targets_that_the_task_would_collate_for_the_whole_part(make_targets, members, size):
    task, model, seen = tagger(make_targets, size=size, **members)
    task.check(model, task.data("0"))
    task.score(model, task.samples(), CPU)
    (outputs, targets), whole = seen[0], task.collate(task.samples())
    _, expected_outputs, expected = task.run_batch(model, whole)
    torch.testing.assert_close(list(leaves(targets)), list(leaves(expected)), equal_nan=True)
    is_token = whole[0].T > 0 if "run_batch" in members else whole[0] > 0
    torch.testing.assert_close(outputs[is_token], expected_outputs[is_token])


def capped(self, samples, size, generator):
    for start in range(0, len(samples), 4):
        tokens, tags = zip(*samples[start : start + 4], strict=True)
        yield padded(0)(tokens), padded(7)(tags)


def randomly_masked(tags):
    return padded(7)([each.masked_fill(torch.rand(len(each)) < 0.5, 3) for each in tags])


@pytest.mark.parametrize(
    ("make_targets", "members"),
    [
        (padded(7), {"order": lambda samples: sorted(samples, key=lambda sample: -len(sample[0]))}),
        (randomly_masked, {}),
        (None, {"collate": Table.collate, "batches": capped}),
    ],
)
def test_the_padding_is_found_though_the_task_sorts_masks_or_limits_its_batches(make_targets, members):
    task, model, seen = tagger(make_targets, size=4, **members)
    task.score(model, task.samples(), CPU)
    assert int((seen[0][1] != 7).sum()) == sum(len(tokens) for tokens, _ in task.samples())


def test_packed_targets_stay_packed():
    task, model, seen = tagger(lambda tags: pack_sequence(tags, enforce_sorted=False))
    task.score(model, task.samples(), CPU)
    torch.testing.assert_close(unpack_sequence(seen[0][1]), [tags for _, tags in task.samples()])


def test_targets_that_no_constant_pads_are_refused_before_the_start():
    task, model, _ = tagger(lambda tags: {"y": F.one_hot(padded(0)(tags), 2)}, size=4)
    with pytest.raises(InputError, match=r"targets\['y'\] differs .* running_metrics"):
        task.check(model, task.data("0"))
    with pytest.raises(InputError, match="running_metrics"):
        task.score(model, task.samples(), CPU)


def cox(risks, times, events):
    order = times.argsort(descending=True)
    return -(risks[order] - risks[order].logcumsumexp(0))[events[order]].sum() / events.sum().clamp(min=1)


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize(
    "pack",
    [
        lambda x, time, event: (x, (time, event)),
        lambda x, time, event: (x, {"time": time, "event": event}),
        lambda x, time, event: {"x": x, "labels": (time, event)},
    ],
)
def test_a_loss_over_the_whole_part_does_not_depend_on_how_outputs_and_targets_are_packed(pack, size):
    forward = staticmethod(lambda net, x: {"risk": net.linear(x)[:, 0]})
    task, model = build(Table, size, forward=forward, loss=lambda self, found, true: cox(found["risk"], *leaves(true)))
    x, _ = rows()
    columns = x, x[:, 0].exp(), x[:, 1] > 0
    expected = cox(model(x)["risk"], *columns[1:]).item()
    assert task.score(model, list(map(pack, *columns)), CPU)["loss"] == pytest.approx(expected)


def test_outputs_that_hold_a_parameter_are_not_joined_for_the_loss():
    forward = staticmethod(lambda net, x: (net.linear(x), net.linear.bias))
    task, model = build(Table, forward=forward, loss=lambda self, found, true: found[0].mean() + found[1].sum())
    assert task.score(model, task.samples(), CPU)["loss"] == pytest.approx(task.loss(model(rows()[0]), None).item())


class Volumes(Table):
    def samples(self):
        generator = torch.Generator().manual_seed(0)
        volumes = [torch.randn(1, 2 + index % 3, 3, 2 + index % 2, generator=generator) for index in range(20)]
        return [(volume, (volume[0] > 0).long()) for volume in volumes]

    def model(self):
        return nn.Conv3d(1, 2, 1)

    def metrics(self, outputs, targets):
        return {"accuracy": (outputs.argmax(1) == targets).float().mean()}


class Voxels:
    count = 0

    def update(self, outputs, targets):
        self.count += targets.numel()

    def compute(self):
        return self.count


def one_at_a_time(self, samples, size, generator):
    return DataLoader(samples, 1, shuffle=True, generator=generator)


@pytest.mark.parametrize(
    ("size", "members"), [(1, {}), (1, {"batches": one_at_a_time}), (8, {"batches": one_at_a_time})]
)
def test_volumes_of_different_sizes_are_checked_scored_and_predicted_one_at_a_time(size, members, tmp_path):
    task, model = build(Volumes, size, running_metrics=lambda self: {"voxels": Voxels()}, **members)
    task.check(model, task.data("0"))
    pairs = [(model(volume[None]), mask[None]) for volume, mask in task.samples()]
    scores, voxels = task.score(model, task.samples(), CPU), sum(mask.numel() for _, mask in pairs)
    accuracy = sum(task.metrics(*pair)["accuracy"].item() for pair in pairs) / len(pairs)
    loss = sum(task.loss(*pair).item() * pair[1].numel() for pair in pairs) / voxels
    assert scores == pytest.approx({"accuracy": accuracy, "voxels": voxels, "loss": loss})
    assert len(predicted(task, model, tmp_path)) == len(pairs)


def test_a_read_that_gives_inputs_alone_is_named(tmp_path):
    task, model = build(Table, read=lambda self, path: rows()[0])
    with pytest.raises(InputError, match=r"^<lambda> \(File .* should be \(inputs, targets\)"):
        predicted(task, model, tmp_path)
