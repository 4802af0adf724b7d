"""FedAlign (Mendieta et al., 2022): the last block should stretch its input alike at full and at reduced width.

K = the top singular value of X_in' X_out, the product of the block's feature maps
R = mean (sg(K_full) - K_narrow)^2,  and the loss is  L + mu sg(L / R) R

Only the narrow pass learns from R: if the full one did, silencing the block's input would be the way to lower it.
Any model can be narrowed here, as zeroing the later channels of the input and of each layer is like removing them.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from pydantic import Field
from torch import Tensor, nn

from ..settings import SettingError
from ..tasks.base import Batch
from .base import Site, Trainer
from .common.layers import (
    WEIGHT_LAYERS,
    Call,
    channel_axis,
    full_precision,
    is_trained,
    main_tensor,
    recording_calls,
    with_tensor,
)
from .common.records import first_records
from .common.tensors.weights import widen
from .fedavg import FedAvg

POWER_ITERATIONS = 10
LARGEST_GRADIENT = 10.0
NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def _weight_layers(block: nn.Module) -> dict[str, nn.Module]:
    # Attention uses the weights of its `out_proj` without calling it.
    return {
        name: layer
        for name, layer in block.named_modules()
        if isinstance(layer, WEIGHT_LAYERS) and not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
    }


def _as_map(features: Tensor, layer: nn.Module) -> Tensor:
    """Return the features with the axes record, channel and one or more of position."""
    features = widen(features).movedim(channel_axis(layer), 1)
    return features if features.ndim > 2 else features[..., None]


def stretch(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return K for each record, from two feature maps with the axes record, channel and position."""
    if inputs.shape[2:] != outputs.shape[2:]:
        inputs = nn.functional.interpolate(inputs, outputs.shape[2:], mode="area")
    inputs, outputs = inputs.flatten(2), outputs.flatten(2)
    if inputs.shape[2] == 1:  # the product has rank 1
        norms: Tensor = inputs.norm(dim=(1, 2)) * outputs.norm(dim=(1, 2))
        return norms
    product = inputs @ outputs.mT / inputs.shape[2]
    with torch.no_grad():
        square, direction = product.mT @ product, torch.ones_like(outputs[..., :1])
        for _ in range(POWER_ITERATIONS):
            direction = nn.functional.normalize(square @ direction, dim=1)
    norms = (product @ direction).norm(dim=(1, 2))
    return norms


def _cut(features: Tensor, layer: nn.Module, width: float) -> Tensor:
    channels = features.movedim(channel_axis(layer), -1)
    kept = torch.arange(channels.shape[-1], device=features.device) < math.ceil(width * channels.shape[-1])
    return (channels * kept).movedim(-1, channel_axis(layer))


@contextmanager
def _narrowed(block: nn.Module, width: float) -> Iterator[None]:
    with ExitStack() as hooks:
        for layer in block.modules():
            if isinstance(layer, (*WEIGHT_LAYERS, *NORMS)):
                hooks.enter_context(layer.register_forward_hook(lambda own, _, output: _cut(output, own, width)))
        yield


class Aligned(Trainer):
    name = "fedalign"

    mu: float = Field(0.45, ge=0)
    """The penalty's size, as a share of the loss."""
    width: float = Field(0.25, gt=0, lt=1)
    """The share of the block's channels that the narrow pass keeps."""
    block: str = ""
    """The submodule to align, such as `layer4`. Unset, the last hidden linear or convolution layer that trains."""

    def _block(self, model: nn.Module) -> nn.Module:
        layers = list(_weight_layers(model))
        if not self.block and len(layers) < 2:
            raise SettingError("model", "fedalign needs a hidden linear or convolution layer; use a deeper model")
        modules = dict(model.named_modules())
        trained = (name for name in reversed(layers[:-1]) if is_trained(modules[name]))
        block: nn.Module | None = modules.get(self.block or next(trained, None) or layers[-2])
        if block is None or not _weight_layers(block):
            known = ", ".join(layers[-4:-1])
            raise SettingError("fedalign.block", f"should name linear or convolution layers, such as {known}")
        return block

    def check(self, site: Site) -> None:
        super().check(site)
        with torch.no_grad():
            self.loss(site, first_records(site, min(2, site.batch_size)))
        notice = "the model's hidden layers are frozen, so fedalign has nothing to align"
        if not self.block and not is_trained(self._block(site.model)) and notice not in site.task.notices:
            site.task.notices.append(notice)

    def unused_settings(self, site: Site) -> dict[str, str]:
        unused = super().unused_settings(site)
        if not self.mu:
            unused |= self._given("width", "block", unused_because="mu is 0")
        elif not is_trained(self._block(site.model)):
            unused |= self._given("mu", "width", "block", unused_because="the block to align is frozen")
        return unused

    def loss(self, site: Site, batch: Batch) -> Tensor:
        block = self._block(site.model)
        with recording_calls(block) as calls:
            loss = super().loss(site, batch)
        if not calls:
            raise SettingError("fedalign.block", "the model never calls that block; name one that it does")
        gap = self._gap(block, calls[-1])
        return loss + self.mu * (loss / gap.clamp(min=1e-12)).detach() * gap

    def _gap(self, block: nn.Module, full: Call) -> Tensor:
        """Return R, by making the block's call again at reduced width."""
        inputs, layers = main_tensor(full.arguments), list(_weight_layers(block).values())
        if inputs is None or not inputs.is_floating_point():
            raise SettingError("fedalign.block", "that block's first input is no map of features; name a later one")
        fewer = _cut(inputs.detach(), layers[0], self.width)
        with _narrowed(block, self.width):
            buffers = {name: buffer.clone() for name, buffer in block.named_buffers()}  # spares running statistics
            outputs = torch.func.functional_call(block, buffers, *with_tensor(full.arguments, inputs, fewer))
        narrow = main_tensor(outputs)
        assert narrow is not None
        with full_precision(inputs.device):
            wanted, reached = (
                stretch(_as_map(entering, layers[0]), _as_map(leaving, layers[-1]))
                for entering, leaving in ((inputs.detach(), full.output.detach()), (fewer, narrow))
            )
        return (wanted - reached).square().mean()

    def adjust_gradients(self, site: Site) -> None:
        nn.utils.clip_grad_norm_(site.model.parameters(), LARGEST_GRADIENT)


class FedAlign(Aligned, FedAvg):
    name = "fedalign"
