"""DP-SGD (Abadi et al., 2016) inside FedAvg, with Opacus's per-record gradients, clipping and accounting.

Each step takes every record with probability q, clips each one's gradient to norm B, adds Gaussian noise of standard
deviation sigma B to their sum, and divides by the expected batch size.
"""

import math
import os
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from ..errors import missing_extra
from ..settings import SettingError
from ..tasks.base import Batch, Task, take
from .base import Site
from .fedavg import FedAvg

ORDERS = (*(1 + tenth / 10 for tenth in range(1, 40)), *range(5, 64), 128, 256, 512)
"""The Renyi orders among which the accountant takes the best."""
TRIAL_RECORDS = 3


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


@contextmanager
def _per_record_gradients(model: nn.Module) -> Iterator[None]:
    from opacus import GradSampleModule

    for layer in model.train().modules():
        if getattr(layer, "inplace", False):  # Opacus's hooks need each layer's output untouched
            layer.inplace = False  # type: ignore[assignment]
    hooked = GradSampleModule(model)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")
            yield
    finally:
        hooked.to_standard_module()


def _check_layers(model: nn.Module) -> None:
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator

    for name, layer in model.named_modules():
        # Opacus overlooks such layers when they have nothing to train.
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False):
            raise SettingError(
                "model",
                f"layer {name} is a {type(layer).__name__}, whose statistics would escape dpsgd's noise; "
                "give a --model with GroupNorm or LayerNorm in its place",
            )
    if faults := ModuleValidator.validate(model.train()) + GradSampleModule.validate(model):
        reason = textwrap.shorten(str(faults[0]).partition(". ")[0], 200, placeholder=" ...")
        raise SettingError("model", f"Opacus cannot train it ({reason}); try opacus.validators.ModuleValidator.fix")


def _check_records_stay_apart(site: Site) -> None:
    """Opacus clips each row of a layer's input, so a record that is spread over several rows would weigh more."""
    from opacus.layers.dp_rnn import RNNLinear

    inputs, _ = take(site.data.train, torch.arange(TRIAL_RECORDS) % len(site.data.train))
    with _per_record_gradients(site.model):
        site.model(inputs)
    for name, layer in site.model.named_modules():
        for seen in vars(layer).pop("activations", ()):
            if len(seen[0]) != TRIAL_RECORDS and not isinstance(layer, RNNLinear):  # which has time first
                raise SettingError(
                    "model",
                    f"layer {name} gets {len(seen[0])} rows for {TRIAL_RECORDS} records, so dpsgd cannot clip each "
                    "record's gradient; keep the records along the first axis",
                )


class DpSgd(FedAvg):
    name = "dpsgd"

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
        _check_layers(site.model)
        _check_records_stay_apart(site)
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
        with _per_record_gradients(site.model):
            for _ in range(steps):
                chosen = (secret_uniform(records) < rate).nonzero()[:, 0]
                if len(chosen):
                    self._clip(site, clipper, [tensor.to(site.device) for tensor in take(site.data.train, chosen)])
                self._add_noise(clipper.params, rate * records)
                site.optimiser.step()
                clipper.zero_grad(set_to_none=True)
        return {"steps": steps, "epsilon": epsilon_spent(tallies, self.delta)}

    def _clip(self, site: Site, clipper: Any, batch: Batch) -> None:
        self.loss(site, batch).backward()
        for parameter in clipper.params:
            if parameter.grad_sample is None:  # the batch did not reach it
                parameter.grad_sample = parameter.new_zeros(len(batch[0]), *parameter.shape)
        clipper.clip_and_accumulate()

    def _add_noise(self, parameters: list[Any], expected_records: float) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        noise = torch.erfinv(2 * secret_uniform(sum(sizes)) - 1).mul_(math.sqrt(2) * self.noise * self.clip)
        for parameter, piece in zip(parameters, noise.split(sizes), strict=True):
            total = piece.view(parameter.shape).to(parameter.device)
            if parameter.summed_grad is not None:
                total = total + parameter.summed_grad
            parameter.grad = (total / expected_records).to(parameter.dtype)
