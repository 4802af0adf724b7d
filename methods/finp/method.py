"""FinP (Zhao, Srewa and Elmalaki, 2026): even out how much each node's update gives away.

node k trains on    loss + beta rho_k ||J||,  and reports the top eigenvalue and the trace of its Hessian
the leader ranks    rho_k from how far those stand from the others', and tells node k alone
and combines with   w_k = (1 - rho_k) / sum_j (1 - rho_j)

`rank`, `balance` and `drift` depart from the paper by default; docs/finp.md has the reasons and the measurements.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...seeds import derive_seed
from ...settings import SettingError
from ...tasks.base import Batch, take
from ..base import Method, Outcome, Site, Update
from ..mixing import RunningMean
from ..training import fit
from .curvature import Curvature, differentiate, draw_records, estimate
from .drift import counter_step, learn_offsets, remember_upload
from .penalties import WEIGHT_LAYERS, jacobian_norms, row_norm_penalty
from .ranks import adaptive_weights, equidistant_weights, relative_ranks

FIRST_RANK = 0.5


@contextmanager
def _twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, without the fused attention and recurrent kernels that have no second derivative."""
    was_training = model.training
    model.eval()
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        yield
    model.train(was_training)


def _class_counts(site: Site) -> Tensor:
    if "class counts" not in site.memory:
        batches = site.task.batches(site.data.train, site.batch_size, site.generator("class counts"))
        site.memory["class counts"] = torch.cat([targets for _, targets in batches]).bincount()
    counts: Tensor = site.memory["class counts"]
    return counts


class FinP(Method):
    name = "finp"
    modes = ("leader", "gossip")

    part: Literal["both", "client", "server"] = "both"
    """For ablations: `client` combines as FedAvg does, and `server` trains as FedAvg does."""
    beta: float = Field(0.05, ge=0)
    """The penalty's strength at rank 1."""
    penalty: Literal["jacobian", "rownorm"] = "jacobian"
    """The spectral norm of d logits / d input, or the product of the layers' largest row norms."""
    aggregation: Literal["adaptive", "pca"] = "adaptive"
    """Weigh by 1 - rank, or so that the result is equally far from all the models."""
    rank: Literal["one-sided", "two-sided"] = "one-sided"
    """Whether only sharper nodes rank high or, as in the paper, flatter ones too."""
    balance: bool = True
    """Keep the node's label frequencies out of its model. The paper does not."""
    drift: float = Field(1.0, ge=0, le=1)
    """How much of its last distance from the combined model a node cancels in the next round. The paper has 0."""
    penalty_every: int = Field(5, ge=1)
    """Take the Jacobian once in this many steps, at that many times the strength."""
    penalty_records: int = Field(16, ge=1)
    """On how many records of the batch."""
    power_iterations: int = Field(3, ge=1)
    """For the Jacobian's spectral norm."""
    hessian_records: int = Field(64, ge=1)
    """The most records behind the Hessian. They pass through the model as one batch."""
    lanczos_steps: int = Field(5, ge=1)
    """Hessian-vector products for the top eigenvalue."""
    trace_probes: int = Field(3, ge=1)
    """Further products for the trace."""

    def check(self, site: Site) -> None:
        if not site.task.classifies:
            raise SettingError("method", "finp is for classifiers, and this task is not one; use fedavg")
        if self.penalty == "rownorm" and not any(isinstance(layer, WEIGHT_LAYERS) for layer in site.model.modules()):
            raise SettingError("finp.penalty", "rownorm needs a model with linear or convolution layers; use jacobian")

    def train(self, site: Site) -> dict[str, float]:
        if self.part == "server":
            return super().train(site) | self.curvature(site)._asdict()
        notes = fit(site, self._penalised_loss(site), counter_step(site))
        if self.drift:
            remember_upload(site, notes["steps"])
        return notes | self.curvature(site)._asdict()

    def loss(self, site: Site, batch: Batch) -> Tensor:
        inputs, targets = batch
        logits = site.model(inputs)
        if self.balance and self.part != "server":
            # With the frequencies given, the model has no reason to learn them.
            counts = _class_counts(site)
            logits = logits + nn.functional.pad(counts, (0, logits.shape[1] - len(counts))).log1p().to(logits)
        return site.task.loss(logits, targets)

    def _penalised_loss(self, site: Site) -> Callable[[Batch], Tensor]:
        strength = self.beta * site.feedback.get("rank", FIRST_RANK)
        steps, generator = count(), site.generator("jacobian")

        def penalised(batch: Batch) -> Tensor:
            loss = self.loss(site, batch)
            if strength and self.penalty == "rownorm":
                return loss + strength * row_norm_penalty(site.model, loss)
            if not strength or next(steps) % self.penalty_every:
                return loss
            with _twice_differentiable(site.model):
                norms = jacobian_norms(site.model, batch[0][: self.penalty_records], self.power_iterations, generator)
            penalty: Tensor = strength * self.penalty_every * norms.mean()
            return loss + penalty

        return penalised

    def curvature(self, site: Site) -> Curvature:
        """Of the plain mean cross-entropy over the node's training set, for the model as it stands."""
        with _twice_differentiable(site.model):
            logits, targets = site.task.outputs(site.model, site.data.train, site.device)
            chosen, weights = draw_records(logits, targets, self.hessian_records, site.generator("curvature"))
            inputs, targets = (tensor.to(site.device) for tensor in take(site.data.train, chosen))
            losses = nn.functional.cross_entropy(site.model(inputs).float(), targets, reduction="none")
            parameters = [parameter for parameter in site.model.parameters() if parameter.requires_grad]
            gradient, product = differentiate(losses @ weights.to(site.device), parameters)
            # All nodes use the same probes, so that much of their error is shared and leaves the ranks alone.
            probes = torch.Generator().manual_seed(derive_seed(site.seed, site.round, "probes"))
            return estimate(product, gradient, self.lanczos_steps, self.trace_probes, probes)

    def combine(self, site: Site, updates: Iterable[Update]) -> Outcome:
        usable = {update.name: update for update in updates if update.notes.keys() >= set(Curvature._fields)}
        statistics = {name: [update.notes[key] for key in Curvature._fields] for name, update in usable.items()}
        ranks = relative_ranks(statistics, self.rank == "one-sided")
        weights, mean = self._weights(usable, ranks), RunningMean(site.start)
        for name, update in usable.items():
            mean.add(name, update.weights, update.mixing * weights[name])
        return Outcome(*mean.result(), feedback={name: {"rank": rank} for name, rank in ranks.items()})

    def _weights(self, updates: dict[str, Update], ranks: dict[str, float]) -> dict[str, float]:
        if self.part == "client" or not updates:
            return {name: update.samples for name, update in updates.items()}
        if self.aggregation == "pca":
            models = [update.weights.vector() for update in updates.values()]
            return dict(zip(updates, equidistant_weights(models), strict=True))
        return adaptive_weights(ranks)

    def adopt(self, site: Site, counted: bool) -> None:
        learn_offsets(site, self.drift)
