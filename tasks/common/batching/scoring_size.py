"""How many samples are scored at once: the run's batch size, or more for a small model of dense layers."""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn
from torch.utils.data import TensorDataset

from ..hooks import Hooks, is_overridden
from .batches import Samples

LARGEST_BATCH = 256
MOST_ACTIVATIONS = 2**22
"""The most numbers that one layer may give for a batch that is larger than the run's."""

DENSE_LAYERS = (nn.Sequential, nn.Linear, nn.BatchNorm1d, nn.LayerNorm, nn.Flatten, nn.Identity, nn.Dropout)
LIGHT_MODULES = ("torch.nn.modules.activation", "covey.tasks.classify.models")


class _Widths(NamedTuple):
    inputs: int
    widest: int


_widths: WeakKeyDictionary[nn.Module, _Widths | None] = WeakKeyDictionary()


def _is_dense(layer: nn.Module) -> bool:
    is_light = type(layer).__module__ in LIGHT_MODULES and not isinstance(layer, nn.MultiheadAttention)
    return is_light or type(layer) in DENSE_LAYERS


def _dense_widths(model: nn.Module) -> _Widths | None:
    """Return the widths of a model that has only dense layers, and None for any other."""
    if model not in _widths:
        linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
        is_dense = linear and all(map(_is_dense, model.modules()))
        widths = [width for layer in linear for width in (layer.in_features, layer.out_features)]
        _widths[model] = _Widths(max(1, widths[0]), max(1, *widths)) if is_dense else None
    return _widths[model]


def scoring_size(task: Hooks, model: nn.Module, samples: Samples = None) -> int:
    """Return the most samples that are scored at once. With `samples`, their own size counts too."""
    size: int = min(task.setup.batch_size, LARGEST_BATCH)
    widths = None if is_overridden(task.run_batch) else _dense_widths(model)
    if widths is None or not (samples is None or isinstance(samples, TensorDataset)):
        return size
    # A dense layer is applied at every position of a sequence or a point cloud.
    positions = 1 if samples is None else math.ceil(math.prod(samples.tensors[0].shape[1:]) / widths.inputs)
    return max(size, min(LARGEST_BATCH, MOST_ACTIVATIONS // (max(1, positions) * widths.widest)))
