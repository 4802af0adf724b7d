"""Small tasks, one for each form of sample, batch and output that a user may bring."""

import random
from collections import UserDict, namedtuple
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from covey.tasks.base import Task

COUNT = 45


def rows():
    x = torch.randn(COUNT, 4, generator=torch.Generator().manual_seed(0))
    return x, (x[:, 0] > 0).long()


def sequences():
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randint(1, 9, (3 + index * 7 % 11,), generator=generator) for index in range(COUNT)]
    return [(each, int(each.float().mean() > 4.5)) for each in tokens]


def pad(samples):
    return pad_sequence([x for x, _ in samples], batch_first=True), torch.tensor([y for _, y in samples])


class Net(nn.Module):
    """Calls `function(self, *args, **kwargs)`, with a few layers at hand."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.embed, self.recur = nn.Linear(4, 2), nn.Embedding(9, 4, padding_idx=0), nn.GRU(4, 4)
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)

    def bag(self, tokens):
        return self.linear(self.embed(tokens).sum(1))


class Table(Task):
    classifies = True
    forward = staticmethod(lambda net, x: net.linear(x))

    def samples(self):
        return TensorDataset(*rows())

    def data(self, node):
        return self.divide(self.samples(), node)

    def read(self, path):
        return self.samples()

    def model(self):
        return Net(self.forward)

    def loss(self, outputs, targets):
        return F.cross_entropy(outputs, targets)


class DictInputs(Table):
    forward = staticmethod(lambda net, inputs: net.linear(inputs["x"]))

    def samples(self):
        return [({"x": x, "name": f"row {y}"}, int(y)) for x, y in zip(*rows(), strict=True)]


class Keywords(Table):
    forward = staticmethod(lambda net, x: net.linear(x))

    def samples(self):
        return [UserDict(x=x.tolist(), labels=int(y)) for x, y in zip(*rows(), strict=True)]


class OwnLoss(Keywords):
    loss = Task.loss

    @staticmethod
    def forward(net, x, labels):
        return {"loss": F.cross_entropy(net.linear(x), labels), "logits": net.linear(x)}


@dataclass(frozen=True)
class Row:
    x: torch.Tensor
    y: torch.Tensor


class Dataclasses(Table):
    def samples(self):
        return [Row(x, y) for x, y in zip(*rows(), strict=True)]

    def run_batch(self, model, batch):
        logits = model(batch.x)
        return self.loss(logits, batch.y), logits, batch.y


Outputs = namedtuple("Outputs", "logits penalty")


class TupleOutputs(Table):
    forward = staticmethod(lambda net, x: Outputs(net.linear(x), net.linear(x).square().mean()))

    def loss(self, outputs, targets):
        return F.cross_entropy(outputs.logits, targets) + 0.1 * outputs.penalty


class OneLogit(Table):
    forward = staticmethod(lambda net, x: net.linear(x)[:, :1])

    def loss(self, outputs, targets):
        return F.binary_cross_entropy_with_logits(outputs[:, 0], targets.float())


class Ragged(Table):
    forward = staticmethod(Net.bag)
    samples = staticmethod(sequences)


class Collated(Ragged):
    collate = staticmethod(pad)


class Loaded(Ragged):
    def batches(self, samples, size, generator):
        return DataLoader(samples, size, shuffle=True, generator=generator, collate_fn=pad, drop_last=True)


class Generated(Ragged):
    def batches(self, samples, size, generator):
        order = random.sample(range(len(samples)), len(samples))
        for start in range(0, len(order), size):
            yield pad([samples[index] for index in order[start : start + size]])


class Capped(Generated):
    def batches(self, samples, size, generator):
        return super().batches(samples, min(size, 3), generator)


class TimeFirst(Table):
    """Its samples stack, but its model cannot take them so."""

    forward = staticmethod(lambda net, x: net.linear(net.recur(x)[0][-1]))

    def samples(self):
        x, y = rows()
        return TensorDataset(torch.stack([x, -x, x], 1), y)

    def batches(self, samples, size, generator):
        for indices in torch.randperm(len(samples), generator=generator).split(size):
            yield samples.tensors[0][indices].transpose(0, 1), samples.tensors[1][indices]


class Packed(Ragged):
    forward = staticmethod(lambda net, packed: net.linear(net.recur(packed)[1][0]))

    def collate(self, samples):
        samples = sorted(samples, key=lambda sample: -len(sample[0]))
        return pack_sequence([x[:, None].repeat(1, 4) / 9 for x, _ in samples]), torch.tensor([y for _, y in samples])


CLASSIFIERS = [Table, DictInputs, Keywords, OwnLoss, Dataclasses, TupleOutputs, OneLogit]
CLASSIFIERS += [Collated, Loaded, Generated, Capped, TimeFirst, Packed]


class Tagger(Table):
    forward = staticmethod(lambda net, tokens: net.linear(net.embed(tokens)))
    padding = -100

    def samples(self):
        return [(tokens, tokens % 2) for tokens, _ in sequences()]

    def collate(self, samples):
        tokens, tags = zip(*samples, strict=True)
        return pad_sequence(tokens, True), pad_sequence(tags, True, self.padding)

    def loss(self, outputs, targets):
        return F.cross_entropy(outputs.flatten(0, 1), targets.flatten(), ignore_index=self.padding)


class MultiLabel(Table):
    def samples(self):
        x, _ = rows()
        return TensorDataset(x, (x[:, :2] > 0).float())

    def loss(self, outputs, targets):
        return F.binary_cross_entropy_with_logits(outputs, targets)


class Detector(Table):
    """Its batches are lists of inputs of different sizes and of dicts, and so are its outputs."""

    classifies = False
    forward = staticmethod(lambda net, images: [{"boxes": net.linear(net.embed(image))} for image in images])

    def samples(self):
        return [(tokens, {"boxes": tokens[:, None].repeat(1, 2) / 9}) for tokens, _ in sequences()]

    def collate(self, samples):
        return tuple(zip(*samples, strict=True))

    def loss(self, outputs, targets):
        pairs = zip(outputs, targets, strict=True)
        return torch.stack([F.mse_loss(found["boxes"], true["boxes"]) for found, true in pairs]).mean()
