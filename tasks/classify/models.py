"""The built-in models, and the calling of a user's own."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from ...errors import InputError
from ...settings import SettingError
from ..plugins import is_user_code, load_object

Shape = Sequence[int]


class Arrange(nn.Module):
    """Gives a batch as floats in the shape that the layers after it expect."""

    def __init__(self, shape: Shape, channels_last: bool = False) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.channels_last = channels_last

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.movedim(-1, 1) if self.channels_last else inputs
        return inputs.float().reshape(len(inputs), *self.shape)


def mlp(shape: Shape, classes: int, hidden: Shape = (256, 128)) -> nn.Module:
    widths = [math.prod(shape), *hidden]
    layers: list[nn.Module] = [Arrange(widths[:1])]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.3)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))


class Frames(nn.Module):
    """Cuts signals into short frames that overlap by half, as batch, frame, values."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def forward(self, signals: Tensor) -> Tensor:
        return signals.unfold(2, self.length, max(1, self.length // 2)).transpose(1, 2).flatten(2)


class MeanOverFrames(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return frames.mean(1)


def signal_cnn(shape: Shape, classes: int) -> nn.Module:
    """A strided and a pointwise convolution, written as matrix products: at this size those are twice as fast."""
    if len(shape) > 2:
        raise SettingError("model", f"signal-cnn takes channels by time, not samples of shape {list(shape)}")
    channels, time = sorted([1, *shape][-2:])
    frame = min(16, time)
    return nn.Sequential(
        Arrange([channels, time], channels_last=shape[0] > shape[-1]),
        Frames(frame),
        nn.Linear(channels * frame, 48),
        nn.LayerNorm(48),
        nn.ReLU(),
        nn.Linear(48, 48),
        nn.ReLU(),
        MeanOverFrames(),
        nn.Linear(48, classes),
    )


def image_cnn(shape: Shape, classes: int) -> nn.Module:
    if len(shape) not in (2, 3):
        raise SettingError("model", f"image-cnn takes images, not samples of shape {list(shape)}")
    channels_last = len(shape) == 3 and shape[2] <= 4 < shape[0]
    channels, height, width = [shape[2], *shape[:2]] if channels_last else [1, *shape][-3:]
    layers: list[nn.Module] = [Arrange([channels, height, width], channels_last)]
    filters = 8 if channels == 1 else 16
    layers += [nn.Conv2d(channels, filters, 5, stride=2, padding=2), nn.GroupNorm(1, filters), nn.ReLU()]
    height, width = math.ceil(height / 2), math.ceil(width / 2)
    while max(height, width) > 8:
        channels, filters = filters, min(128, 2 * filters)
        layers += [nn.Conv2d(channels, filters, 3, stride=2, padding=1), nn.ReLU()]
        height, width = math.ceil(height / 2), math.ceil(width / 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(filters * height * width, classes))


BUILT_IN: dict[str, Callable[[Shape, int], nn.Module]] = {
    "linear": partial(mlp, hidden=()),
    "mlp": mlp,
    "pamap2-mlp": partial(mlp, hidden=(512, 256, 128)),
    "ppg-dalia-mlp": partial(mlp, hidden=(256, 128, 64)),
    "signal-cnn": signal_cnn,
    "image-cnn": image_cnn,
}


def suited_to(shape: Shape) -> str:
    if len(shape) == 2:
        return "image-cnn" if min(shape) >= 8 and max(shape) < 2 * min(shape) else "signal-cnn"
    return "image-cnn" if len(shape) == 3 else "mlp"


def _call_own(spec: str, shape: Shape, classes: int) -> nn.Module:
    build = load_object(spec)
    if isinstance(build, nn.Module) or not callable(build):
        raise InputError(f"{spec} should be a class or a function that returns a model, not a {type(build).__name__}")
    size = math.prod(shape)
    offered = {"shape": tuple(shape), "inputs": size, "in_features": size, "classes": classes, "num_classes": classes}
    parameters = inspect.signature(build).parameters
    for name, parameter in parameters.items():
        optional = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in offered and parameter.default is parameter.empty and not optional:
            raise InputError(f"{spec} asks for {name!r}; give that a default, or name it one of {', '.join(offered)}")
    model: nn.Module = build(**{name: value for name, value in offered.items() if name in parameters})
    return model


def build_model(spec: str, shape: Shape, classes: int) -> nn.Module:
    if is_user_code(spec):
        return _call_own(spec, shape, classes)
    if spec.lower() not in BUILT_IN:
        raise SettingError("model", f"should be one of {', '.join(BUILT_IN)}, or file.py:callable, not {spec!r}")
    return BUILT_IN[spec.lower()](shape, classes)
