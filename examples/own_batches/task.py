import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from covey.tasks.base import Task


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.decide = nn.Embedding(20, 16), nn.Linear(16, 2)

    def forward(self, tokens, mask):
        return self.decide((self.embed(tokens) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class Sentences(Task):
    """Tells whether most of a sequence's tokens are high. The sequences differ in length."""

    classifies = True

    def data(self, node):
        generator = torch.Generator().manual_seed(self.setup.nodes.index(node))
        sequences = [torch.randint(20, (5 + index % 5 * 2,), generator=generator) for index in range(400)]
        return self.divide([(tokens, int((tokens >= 10).float().mean() > 0.5)) for tokens in sequences], node)

    def collate(self, samples):
        sequences, labels = zip(*samples, strict=True)
        tokens = pad_sequence(sequences, batch_first=True, padding_value=-1)
        return {"tokens": tokens.clamp(min=0), "mask": tokens >= 0, "labels": torch.tensor(labels)}

    def model(self):
        return Reader()

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets)

    def metrics(self, outputs, targets):
        return {"accuracy": (outputs.argmax(1) == targets).float().mean()}
