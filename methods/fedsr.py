"""FedSR, the super-resolution baseline of FedVSR's paper: a contrastive term, and aggregation by similarity.

each client adds   -mu ln(e^(c+ / tau) / (e^(c+ / tau) + e^(c- / tau)))
each tensor is     sum_k softmax_k(cos(theta_k, theta_start)) theta_k,   and in round 1 as in FedAvg

c+ and c- are the cosines between the model's representation of a batch and those of the global model and of the
client's previous model. A representation is the first convolution's output, averaged over space and passed through a
512-256 projection head. The head is drawn from the seed and not trained, as it is no part of the model.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from ..seeds import derive_seed
from ..settings import SettingError
from ..tasks.base import Batch
from .base import Aggregator, Method, Outcome, Site, Trainer, Update
from .common.layers import full_precision, is_trained, recording_calls
from .common.tensors.weights import Kind, widen
from .common.training.loop import fit
from .mixing import RunningMean


def _first_layer(model: nn.Module) -> nn.Module:
    """Return the first convolution or, failing that, the first linear layer. One that is frozen is the last resort."""
    kinds = nn.modules.conv._ConvNd, nn.Linear
    layers = [layer for kind in kinds for layer in model.modules() if isinstance(layer, kind)]
    if not layers:
        raise SettingError("method", "fedsr needs a model with a convolution or a linear layer; use fedavg")
    return next(filter(is_trained, layers), layers[0])


def _copy_of(layer: nn.Module) -> dict[str, Tensor]:
    return {name: value.detach().clone() for name, value in layer.named_parameters()}


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _pooled(layer: nn.Module, output: Tensor) -> Tensor:
    output = output.flatten(0, -2) if isinstance(layer, nn.Linear) else output.flatten(2).mean(2)
    return output.float()


class Contrastive(Trainer):
    name = "fedsr"

    mu: float = Field(0.1, ge=0)
    """The weight of the contrastive term."""
    temperature: float = Field(0.07, gt=0)
    """tau."""

    def check(self, site: Site) -> None:
        super().check(site)
        _first_layer(site.model)

    def unused_settings(self, site: Site) -> dict[str, str]:
        unused = {} if self.mu else self._given("temperature", unused_because="mu is 0")
        return super().unused_settings(site) | unused

    def contrast(self, own: Tensor, common: Tensor, previous: Tensor) -> Tensor:
        """Return the contrastive term, from the representations under the own, global and previous model."""
        toward, away = (functional.cosine_similarity(own, other) for other in (common, previous))
        return self.mu * functional.softplus((away - toward) / self.temperature).mean()

    def train(self, site: Site) -> dict[str, float]:
        layer = _first_layer(site.model)
        common = _copy_of(layer)
        previous = {name: value.to(site.device) for name, value in site.memory.get("previous", {}).items()}
        if _shapes(previous) != _shapes(common):  # there is no earlier round, or it trained another layer
            previous = common
        generator = torch.Generator().manual_seed(derive_seed(site.seed, "projection head"))
        width = layer.out_features if isinstance(layer, nn.Linear) else cast(int, layer.out_channels)
        inner, outer = (torch.randn(shape, generator=generator).to(site.device) for shape in ((width, 512), (512, 256)))

        def represent(outputs: Iterable[Tensor]) -> Tensor:
            pooled = torch.cat([_pooled(layer, output) for output in outputs])
            with full_precision(site.device):
                return (pooled @ inner).relu() @ outer

        def loss(batch: Batch) -> Tensor:
            with recording_calls(layer) as calls:  # a recurrent model calls the layer for each frame
                base = self.loss(site, batch)
            if not calls:
                return base
            with torch.no_grad():
                others = [
                    represent(functional_call(layer, weights, *call.arguments) for call in calls)
                    for weights in (common, previous)
                ]
            return base + self.contrast(represent(call.output for call in calls), *others)

        notes = fit(site, loss, lambda: self.adjust_gradients(site), resumable=type(self).train is Contrastive.train)
        site.memory["previous"] = {name: value.cpu() for name, value in _copy_of(layer).items()}
        return notes


class Similarity(Aggregator):
    name = "similarity"

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        if site.round == 1:
            return super().combine(site, updates)
        names = [slot.names[0] for slot in site.start.layout.slots if slot.kind in (Kind.TRAINABLE, Kind.STATISTIC)]
        start = {name: widen(site.start.tensors[name]).flatten() for name in names}
        sums = {name: torch.zeros_like(tensor) for name, tensor in start.items()}
        similarity: dict[str, dict[str, float]] = {}
        plain = RunningMean(site.start)  # settles the integer buffers
        for update in updates:
            if update.samples and update.mixing:
                plain.add(update.name, update.weights, update.mixing)
                similarity[update.name] = own = {}
                for name in names:
                    tensor = widen(update.weights.tensors[name]).flatten()
                    cosine = functional.cosine_similarity(tensor.double(), start[name].double(), 0)
                    own[name] = update.mixing * math.exp(cosine)
                    sums[name].add_(tensor, alpha=own[name])
            del update  # frees its buffer while the next one arrives
        result, used = plain.result()
        if not used or not names:
            return Outcome(result, used)
        totals = {name: sum(own[name] for own in similarity.values()) for name in names}
        for name in names:
            result.tensors[name].view(-1).copy_(sums[name] / totals[name])
        shares = {node: fmean(own[name] / totals[name] for name in names) for node, own in similarity.items()}
        return Outcome(result, shares)


class FedSr(Contrastive, Similarity, Method):
    name = "fedsr"
    modes = ("leader", "gossip")

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        # The published rule has no weights for edges.
        return super().combine(site, updates if site.round == 1 else map(partial(replace, mixing=1.0), updates))
