"""FinP (Zhao, Srewa and Elmalaki, 2026): even out how much each node's update gives away.

node k trains on    loss + beta rho_k ||J||,  and reports the top eigenvalue and the trace of its Hessian
the leader ranks    rho_k from how far those stand from the others', and tells node k alone
and combines with   w_k in proportion to 1 - discount rho_k

By default `rank`, `discount`, `balance`, `drift` and `average` depart from the paper; docs/finp.md has the reasons.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import count
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...seeds import derive_seed
from ...settings import SettingError
from ...tasks.base import Batch
from ...tasks.batches import take
from ..base import Method, Outcome, Site, Update
from ..common.training import fit
from ..mixing import RunningMean
from .blending import TailAverage, counter_step, label_shift, learn_offsets, remember_upload
from .curvature import Curvature, differentiate, draw_records, hutchinson_trace, top_eigenvalue, warm_start
from .penalties import WEIGHT_LAYERS, jacobian_norms, row_norm_penalty
from .ranks import adaptive_weights, equidistant_weights, relative_ranks
from .record_trace import is_piecewise_linear, trace_by_record, watching

FIRST_RANK = 0.5
HESSIAN_RECORDS = 256


@contextmanager
def _twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, without the fused attention and recurrent kernels that have no second derivative."""
    was_training = model.training
    model.eval()
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        yield
    model.train(was_training)


def _on_device(site: Site, chosen: Tensor) -> Batch:
    return [tensor.to(site.device) for tensor in take(site.data.train, chosen)]


def _hessian_batch(site: Site, most: int, generator: torch.Generator) -> tuple[Batch, Tensor]:
    """Records, and their weights in the mean over the whole training set."""
    records = len(site.data.train)
    if records <= most:
        chosen, weights = torch.arange(records), torch.full((records,), 1 / records)
    else:
        chosen, weights = draw_records(*site.task.outputs(site.model, site.data.train, site.device), most, generator)
    return _on_device(site, chosen), weights


class FinP(Method):
    name = "finp"
    modes = ("leader", "gossip")

    part: Literal["both", "client", "server"] = "both"
    """For ablations: `client` combines as FedAvg does, and `server` trains as FedAvg does."""
    beta: float = Field(0.02, ge=0)
    """The penalty's strength at rank 1."""
    penalty: Literal["jacobian", "rownorm"] = "jacobian"
    """The spectral norm of d logits / d input, or the product of the layers' largest row norms."""
    aggregation: Literal["adaptive", "pca"] = "adaptive"
    """Weigh by rank, or so that the result is equally far from all the models."""
    rank: Literal["one-sided", "two-sided"] = "one-sided"
    """Whether only sharper nodes rank high or, as in the paper, flatter ones too."""
    discount: float = Field(0.3, ge=0, le=1)
    """The share of its weight that a node loses at rank 1. The paper has 1."""
    balance: bool = True
    """Keep the node's label skew out of its model. The paper does not."""
    drift: float = Field(1.0, ge=0, le=1)
    """How much of its last distance from the combined model a node cancels in the next round. The paper has 0."""
    average: bool = True
    """Upload the mean of the round's later steps, and not the last. The paper does not."""
    penalty_every: int = Field(10, ge=1)
    """Take the Jacobian once in this many steps, at that many times the strength."""
    penalty_records: int = Field(16, ge=1)
    """On how many records of the batch."""
    power_iterations: int = Field(3, ge=1)
    """For the Jacobian's spectral norm."""
    hessian_records: int | None = Field(None, ge=1)
    """The most records behind the Hessian, in one batch. Unset, 256, or 128 for a model that needs `trace_probes`."""
    lanczos_steps: int = Field(4, ge=1)
    """Hessian-vector products for the top eigenvalue."""
    trace_probes: int = Field(3, ge=1)
    """Further products for the trace. A plain ReLU network needs none."""

    def check(self, site: Site) -> None:
        if not site.task.classifies:
            raise SettingError("method", "finp is for classifiers, and this task is not one; use fedavg")
        if self.penalty == "rownorm" and not any(isinstance(layer, WEIGHT_LAYERS) for layer in site.model.modules()):
            raise SettingError("finp.penalty", "rownorm needs a model with linear or convolution layers; use jacobian")
        # Autograd needs it for a vector-Jacobian product. Imported before the fork, it is shared by the daemons.
        import_module("torch.fx.experimental.symbolic_shapes")

    def unused_settings(self, site: Site) -> dict[str, str]:
        of_jacobian = "penalty_every", "penalty_records", "power_iterations"
        unused: dict[str, str] = {}
        if self.penalty == "rownorm":
            unused |= self._given(*of_jacobian, unused_because="it is for the jacobian penalty")
        if not self.beta:
            unused |= self._given("penalty", *of_jacobian, unused_because="beta is 0")
        if self.aggregation == "pca":
            unused |= self._given("discount", unused_because="it is for the adaptive aggregation")
        if self.part == "server":
            of_client = "beta", "penalty", "balance", "drift", "average", *of_jacobian
            unused |= self._given(*of_client, unused_because="with part=server the nodes train as in fedavg")
        if self.part == "client":
            unused |= self._given(
                "aggregation", "discount", unused_because="with part=client it combines as fedavg does"
            )
        return unused

    def train(self, site: Site) -> dict[str, float]:
        if self.part == "server":
            return super().train(site) | self.curvature(site)._asdict()
        average, counter = TailAverage(site.model) if self.average else None, counter_step(site)

        def before_step() -> None:
            self.adjust_gradients(site)
            if average:
                average.add()
            counter()

        notes = fit(site, self._penalised_loss(site), before_step)
        if average:
            average.install()
        if self.drift:
            remember_upload(site, notes["steps"])
        return notes | self.curvature(site)._asdict()

    def _penalised_loss(self, site: Site) -> Callable[[Batch], Tensor]:
        strength: float = self.beta * site.feedback.get("rank", FIRST_RANK)
        generator = site.generator("jacobian")
        steps = count(int(torch.randint(self.penalty_every, (), generator=generator)))  # fair to a round of few steps
        shift, criterion = label_shift(site) if self.balance else None, self.criterion(site)

        def penalised(batch: Batch) -> Tensor:
            inputs, targets = batch
            logits = site.model(inputs)
            loss = criterion(logits if shift is None else logits + shift.to(logits.dtype), targets)
            if strength and self.penalty == "rownorm":
                return loss + row_norm_penalty(site.model, loss) * strength
            if not strength or next(steps) % self.penalty_every:
                return loss
            with _twice_differentiable(site.model):
                norms = jacobian_norms(site.model, inputs[: self.penalty_records], self.power_iterations, generator)
            penalty: Tensor = strength * self.penalty_every * norms.mean()
            return loss + penalty

        return penalised

    def curvature(self, site: Site) -> Curvature:
        """Of the plain mean cross-entropy over the node's training set, for the model as it stands."""
        generator = site.generator("curvature")
        parameters = [parameter for parameter in site.model.parameters() if parameter.requires_grad]
        with _twice_differentiable(site.model):
            needs_probes = not is_piecewise_linear(site.model(_on_device(site, torch.arange(2))[0]))
            # Probes nearly double the products, and their noise far outweighs that of drawing fewer records.
            most = self.hessian_records or (HESSIAN_RECORDS // 2 if needs_probes else HESSIAN_RECORDS)
            (inputs, targets), weights = _hessian_batch(site, most, generator)
            with watching(site.model) as passes:
                logits = site.model(inputs)
            loss = nn.functional.cross_entropy(logits.float(), targets, reduction="none") @ weights.to(site.device)
            gradient, product = differentiate(loss, parameters)
            start = warm_start(gradient, site.memory.get("eigenvector"))
            eigenvalue, site.memory["eigenvector"] = top_eigenvalue(product, start, self.lanczos_steps, generator)
            if not needs_probes:
                return Curvature(eigenvalue, trace_by_record(logits, weights, passes, parameters, generator))
            # All nodes use the same probes, so that part of their error is shared and leaves the ranks alone.
            shared = torch.Generator().manual_seed(derive_seed(site.seed, site.round, "probes"))
            return Curvature(eigenvalue, hutchinson_trace(product, gradient, self.trace_probes, shared))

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
        return adaptive_weights(ranks, self.discount)

    def adopt(self, site: Site, counted: bool) -> None:
        if not counted:  # no other node would offset its offset, which would then push the combined model for long
            site.memory.pop("upload", None)
            return
        # In step with the node's weight, so that the offsets of all nodes go on summing to zero as ranks change.
        is_discounted = self.part == "both" and self.aggregation == "adaptive"
        learn_offsets(site, self.drift * (1 - is_discounted * self.discount * site.feedback.get("rank", FIRST_RANK)))
