"""Which class a classifier's logits are held against, and labels that name no class."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from covey.errors import InputError
from covey.tasks.base import Parts, Task
from covey.tasks.common.batching.steps import class_logits_of, outputs_of
from covey.tasks.common.plugins import blame_user_code
from support.batch_tasks import Table, Tagger, rows, sequences
from support.task_tools import CPU, build


def same_token(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def next_token(logits, labels, **options):
    return same_token(logits[:, :-1], labels[:, 1:], **options)


def smoothed(loss):
    return lambda logits, labels: loss(logits, labels, label_smoothing=0.1)


class Words(nn.Embedding):
    def __init__(self, loss):
        super().__init__(9, 9)
        self.loss = loss

    def forward(self, tokens, labels):
        logits = super().forward(tokens)
        return {"loss": self.loss(logits, labels), "logits": logits}


class Text(Tagger):
    def samples(self):
        return [(tokens, tokens) for tokens, _ in sequences()]

    def collate(self, samples):
        return dict(zip(("tokens", "labels"), super().collate(samples), strict=True))


def language_task(loss, place):
    def run_batch(self, model, batch):
        return *model(**batch).values(), batch["labels"]

    members = {
        "model": {"loss": Task.loss},
        "task": {"loss": lambda self, outputs, targets: loss(outputs["logits"], targets)},
        "run_batch": {"run_batch": run_batch},
    }
    return build(Text, model=lambda self: Words(loss), **members[place])


@pytest.mark.parametrize(
    ("loss", "place", "shift"),
    [
        *((next_token, place, 1) for place in ("model", "task", "run_batch")),
        *((same_token, place, 0) for place in ("model", "task", "run_batch")),
        (smoothed(next_token), "task", 1),
        (smoothed(same_token), "task", 0),
    ],
)
def test_a_tokens_logits_are_paired_with_the_target_that_the_loss_gives_them(loss, place, shift):
    task, model = language_task(loss, place)
    batch = task.collate(task.samples())
    logits, classes = class_logits_of(task, *outputs_of(task, model, batch))
    assert classes.equal(torch.cat([tokens[shift:] for tokens, _ in task.samples()]))
    assert logits.equal(model.weight[torch.cat([tokens[: len(tokens) - shift] for tokens, _ in task.samples()])])
    assert task.score(model, task.samples(), CPU)["loss"] == pytest.approx(model(**batch)["loss"].item())


def test_uniform_logits_leave_the_pairing_to_a_later_batch():
    task, model = language_task(same_token, "model")
    batch, uniform = task.collate(task.samples()), Words(same_token)
    nn.init.zeros_(uniform.weight)
    task.check(uniform, task.data("0"))
    assert len(class_logits_of(task, *outputs_of(task, model, batch))[1]) == int((batch["tokens"] > 0).sum())


@pytest.mark.parametrize("place", ["model", "run_batch"])
def test_a_loss_that_shows_no_pairing_gives_no_logits_only_if_the_labels_are_the_inputs(place):
    task, model = language_task(smoothed(next_token), place)
    assert class_logits_of(task, *outputs_of(task, model, task.collate(task.samples()))) is None
    task, model = language_task(smoothed(same_token), place)
    classes = class_logits_of(task, *outputs_of(task, model, task.collate(Tagger.samples(task))))[1]
    assert classes.equal(torch.cat([tags for _, tags in Tagger.samples(task)]))


@pytest.mark.parametrize("hold", [TensorDataset, lambda x, y: list(zip(x, y.tolist(), strict=True))])
def test_a_label_without_an_output_is_refused_unless_the_loss_ignores_it(hold):
    task, model = build(Table, loss=lambda self, outputs, targets: F.cross_entropy(outputs, targets, ignore_index=2))
    x, y = rows()
    y[20] = 2
    task.check(model, task.divide(hold(x, y), "0"))
    y[30] = 3
    with pytest.raises(InputError, match=r"test sample has the label 3, .* 0 to 1"):
        try_on_node(task, model, Parts(task.samples(), task.samples(), hold(x, y)))
    with pytest.raises(InputError, match="the label 3"):
        try_on_node(task, model, task.divide(hold(x, y), "0"))


def try_on_node(task, model, parts):
    with blame_user_code("trying the model"):
        task.check(model, parts)
