"""DP-SGD (Abadi et al., 2016) inside FedAvg, with Opacus's per-record gradients, clipping and accounting.

Each step takes every record with probability q, clips each one's gradient to norm B, adds Gaussian noise of standard
deviation sigma B to their sum, and divides by the expected batch size.

That sum must be all that a record moves, so what a forward pass does to the model's parameters and buffers is undone.
"""

import math
import os
import warnings
from functools import cache
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from ...errors import missing_extra
from ...settings import SettingError
from ...tasks.base import Task
from ...tasks.batches import take
from ..base import Site
from ..common.side_effects import SavedTensors, only_reads_parameters
from ..fedavg import FedAvg
from .per_record import check_model, per_record_gradients, unseen_use

ORDERS = (*(1 + tenth / 10 for tenth in range(1, 40)), *range(5, 64), 128, 256, 512)
"""The Renyi orders among which the accountant takes the best."""


def secret_uniform(count: int) -> Tensor:
    """In (0, 1), straight from the operating system: torch's CPU generator keeps only 32 bits of a seed."""
    bits = torch.frombuffer(bytearray(os.urandom(8 * count)), dtype=torch.int64)
    return ((bits & (2**52 - 1)).double() + 0.5) / 2**52


@cache
def _divergences(noise: float, rate: float) -> Any:
    from opacus.accountants.analysis.rdp import compute_rdp

    return compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=ORDERS)


def epsilon_spent(tallies: dict[str, int], delta: float) -> float:
    """Over all the steps that are tallied as `dpsgd NOISE RATE`, so a change of settings forgets nothing."""
    from opacus.accountants.analysis.rdp import get_privacy_spent

    spent = [(key.split()[1:], steps) for key, steps in tallies.items() if key.startswith("dpsgd ") and steps]
    if not spent:
        return 0.0
    total = sum(steps * _divergences(float(noise), float(rate)) for (noise, rate), steps in spent)
    with warnings.catch_warnings(action="ignore"):  # an order at the end of the range still gives a true bound
        return max(0.0, float(get_privacy_spent(orders=ORDERS, rdp=total, delta=delta)[0]))


class DpSgd(FedAvg):
    name = "dpsgd"
    is_differentially_private = True

    noise: float = Field(1.0, ge=0.01)
    """The noise's standard deviation, as a multiple of `clip`."""
    clip: float = Field(1.0, gt=0)
    """The largest norm of one record's gradient."""
    delta: float = Field(1e-5, gt=0, lt=1)
    """The delta at which epsilon is reported."""

    def check(self, site: Site) -> None:
        try:
            import opacus  # noqa: F401
        except ImportError:
            raise missing_extra("dpsgd", "opacus") from None
        if not site.task.classifies and type(site.task).batches is not Task.batches:
            raise SettingError("method", "dpsgd draws its own batches, and this task makes its own; use fedavg")
        if list(site.private.parameters()):
            raise SettingError("method", "this task trains a head of its own, which would escape dpsgd's noise")
        check_model(site, lambda batch: self.loss(site, batch))
        self._clipper(site)  # building an optimiser imports much of torch, which the daemons can then share

    def _clipper(self, site: Site) -> Any:
        from opacus.optimizers import DPOptimizer

        unused = torch.optim.SGD([parameter for parameter in site.model.parameters() if parameter.requires_grad])
        return DPOptimizer(unused, noise_multiplier=0, max_grad_norm=self.clip, expected_batch_size=1)

    def train(self, site: Site) -> dict[str, float]:
        """Reports no loss, which would carry no noise."""
        records = len(site.data.train)
        steps_an_epoch = math.ceil(records / site.batch_size)
        rate, steps = 1 / steps_an_epoch, site.epochs * steps_an_epoch
        tallies = site.tally(f"dpsgd {self.noise!r} {rate!r}", steps)  # first, so that no crash leaves a step unpaid
        clipper = self._clipper(site)
        may_write = not only_reads_parameters(site.model)
        with per_record_gradients(site.model):
            for _ in range(steps):
                chosen = (secret_uniform(records) < rate).nonzero()[:, 0]
                saved = SavedTensors(site.model) if may_write else None
                sums = self._clipped_sums(site, clipper, chosen, saved) if len(chosen) else None
                self._add_noise(clipper.params, sums, rate * records)
                site.optimiser.step()
                clipper.zero_grad(set_to_none=True)
        return {"steps": steps, "epsilon": epsilon_spent(tallies, self.delta)}

    def _clipped_sums(
        self, site: Site, clipper: Any, chosen: Tensor, saved: SavedTensors | None
    ) -> list[Tensor] | None:
        """Return, by parameter, the sum of these records' clipped gradients. One that is not finite adds nothing."""
        self.loss(site, [tensor.to(site.device) for tensor in take(site.data.train, chosen)]).backward()
        for parameter in clipper.params:
            if parameter.grad_sample is None:
                if parameter.grad is not None:  # in a branch that the records of the trial did not take
                    raise unseen_use(next(name for name, own in site.model.named_parameters() if own is parameter))
                parameter.grad_sample = parameter.new_zeros(len(chosen), *parameter.shape)
        clipper.clip_and_accumulate()
        sums = [parameter.summed_grad for parameter in clipper.params]
        clipper.zero_grad(set_to_none=True)
        has_written = bool(saved and saved.restore())
        is_finite = bool(torch.stack(torch._foreach_norm(sums)).isfinite().all())
        if len(chosen) == 1 or (is_finite and not has_written):
            return sums if is_finite else None
        # Through what the pass wrote, one record may have changed the others' gradients. So each is taken alone.
        torch._foreach_zero_(sums)
        for record in chosen.split(1):
            if own := self._clipped_sums(site, clipper, record, saved):
                torch._foreach_add_(sums, own)
        return sums

    def _add_noise(self, parameters: list[Any], sums: list[Tensor] | None, expected_records: float) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        noise = torch.erfinv(2 * secret_uniform(sum(sizes)) - 1).mul_(math.sqrt(2) * self.noise * self.clip)
        for index, (parameter, piece) in enumerate(zip(parameters, noise.split(sizes), strict=True)):
            total = piece.view(parameter.shape).to(parameter.device)
            if sums:
                total = total + sums[index]
            parameter.grad = (total / expected_records).to(parameter.dtype)
