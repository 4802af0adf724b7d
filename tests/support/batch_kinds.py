"""One tiny task for each form of batch and of output. Each is easy to learn, and has one common class."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from covey.seeds import derive_seed
from covey.tasks.base import Parts, Task
from support.federation import Federation

CLASSES, WIDTH, LENGTH = 3, 8, 5
PADDING = 0
SIZES = (24, 8, 24)


def layers(outputs=CLASSES):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))


def features(label):
    return 3 * torch.eye(WIDTH)[label] + torch.randn(WIDTH) / 2


def tokens(label, length):
    """Each class has two words of its own."""
    return 1 + 2 * label + torch.randint(2, (length,))


class Kind(Task):
    classifies = True

    def data(self, node):
        torch.manual_seed(derive_seed(0, node))
        return Parts(*([self.sample(index % 4 % CLASSES) for index in range(size)] for size in SIZES))

    def sample(self, label):
        return features(label), label

    def model(self):
        return layers()


class Classifier(Kind):
    def loss(self, outputs, targets):
        return functional.cross_entropy(outputs, targets)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(1 + 2 * CLASSES, WIDTH), layers()

    def forward(self, inputs):
        mask = inputs["attention_mask"][..., None]
        pooled = (self.embed(inputs["input_ids"]) * mask).sum(1) / mask.sum(1)
        return self.layers[2](self.layers[0](input=pooled).relu())


def encoded(label):
    mask = torch.arange(LENGTH) <= torch.randint(LENGTH, ())
    return {"attention_mask": mask.float(), "input_ids": tokens(label, LENGTH) * mask}


class DictInputs(Classifier):
    def sample(self, label):
        return encoded(label), label

    def model(self):
        return Reader()


class OwnLoss(Kind):
    """As with Hugging Face's models, a batch is the model's arguments, and the model returns the loss."""

    class Model(Reader):
        def forward(self, input_ids, attention_mask, labels):
            logits = super().forward({"input_ids": input_ids, "attention_mask": attention_mask})
            return {"loss": functional.cross_entropy(logits, labels), "logits": logits}

    def sample(self, label):
        return encoded(label) | {"labels": label}

    def model(self):
        return self.Model()


class TupleOutputs(Kind):
    class Model(nn.Sequential):
        def forward(self, inputs):
            hidden = self[1](self[0](inputs))
            return self[2](hidden), hidden

    def model(self):
        return self.Model(*layers())

    def loss(self, outputs, targets):
        return functional.cross_entropy(outputs[0], targets) + 0.01 * outputs[1].square().mean()


class Ragged(Classifier):
    """Sequences that a DataLoader pads. The model has no mask, so its outputs depend on the padding."""

    class Model(Reader):
        def forward(self, words):
            return self.layers(self.embed(words).amax(1))

    def sample(self, label):
        return tokens(label, 1 + int(torch.randint(2 * LENGTH, ()))), label

    def batches(self, samples, size, generator):
        def pad(rows):
            return pad_sequence([words for words, _ in rows], True), torch.tensor([label for _, label in rows])

        return DataLoader(samples, size, shuffle=True, generator=generator, collate_fn=pad)

    def model(self):
        return self.Model()


class Tagging(Kind):
    """A class for each token of padded sequences. The loss is a mean over the batch's tokens."""

    def sample(self, label):
        tags = torch.randint(CLASSES, (1 + int(torch.randint(2 * LENGTH, ())),))
        return tokens(tags, len(tags)), tags

    def collate(self, samples):
        words, tags = zip(*samples, strict=True)
        return pad_sequence(words, True, PADDING), pad_sequence(tags, True, -100)

    def model(self):
        return nn.Sequential(nn.Embedding(1 + 2 * CLASSES, WIDTH), *layers())

    def loss(self, outputs, targets):
        return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())


class SeveralTargets(Kind):
    classifies = False

    def sample(self, label):
        return features(label), label, torch.tensor(label / 2)

    def model(self):
        return layers(CLASSES + 1)

    def run_batch(self, model, batch):
        inputs, classes, numbers = batch
        outputs = model(inputs)
        loss = functional.cross_entropy(outputs[:, 1:], classes) + functional.mse_loss(outputs[:, 0], numbers)
        return loss, outputs, (classes, numbers)


class MultiLabel(Kind):
    def sample(self, label):
        return features(label), 1 - torch.eye(CLASSES)[label]

    def loss(self, outputs, targets):
        return functional.binary_cross_entropy_with_logits(outputs, targets)


class OneLogit(MultiLabel):
    def sample(self, label):
        return features(label), torch.tensor([float(label == 1)])

    def model(self):
        return layers(1)


class Dense(Classifier):
    def sample(self, label):
        classes = torch.randint(CLASSES, (2, 4))
        return features(classes).movedim(-1, 0), classes

    def model(self):
        return nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.ReLU(), nn.Conv2d(WIDTH, CLASSES, 1))


class LossAlone(Kind):
    """An autoencoder, whose step gives no outputs."""

    classifies = False

    def sample(self, label):
        return features(label)

    def model(self):
        return layers(WIDTH)

    def run_batch(self, model, batch):
        return functional.mse_loss(model(batch), batch)


class FrozenBase(DictInputs):
    """Only a low-rank adapter and the head train. As in LoRA, the adapter starts at zero."""

    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.down, self.up = base, nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, input):
            return self.base(input) + self.up(self.down(input))

    def model(self):
        model = Reader()
        model.embed.requires_grad_(False)
        model.layers[0] = self.Adapted(model.layers[0].requires_grad_(False))
        return model


class OwnLoop(Classifier):
    def train_round(self, training):
        for inputs, targets in training.batches:
            training.optimiser.zero_grad()
            loss = self.loss(training.model(inputs), targets)
            loss.backward()
            training.optimiser.step()
        return {"loss": loss.item()}


KINDS = [
    kind.__name__
    for kind in (
        *(DictInputs, OwnLoss, TupleOutputs, Ragged, Tagging, SeveralTargets),
        *(MultiLabel, OneLogit, Dense, LossAlone, FrozenBase, OwnLoop),
    )
]


def on_kind(kind, method, settings=None, **run):
    """Return a small federation on one of the tasks above. `settings` are the method's."""
    run = {"nodes": 3, "rounds": 2, "epochs": 1, "batch_size": 8, "tables": {method: settings or {}}} | run
    return Federation(method=method, task=f"{__file__}:{kind}", **run)
