"""Finds the tensors that the `keep_local` setting keeps on each node."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ....settings import SettingError
from .frozen import keeps_statistics

NORMALISATION = ("fedbn", "batchnorm")
LAST_LAYER = ("fedper", "head")


def matching(setting: str, pattern: str, model: nn.Module) -> frozenset[str]:
    """Return the `state_dict` names in which the pattern is found. Raises `SettingError` if it is malformed."""
    try:
        return frozenset(filter(re.compile(pattern).search, model.state_dict()))
    except re.error as error:
        raise SettingError(setting, f"should be a regular expression ({error})") from None


@contextmanager
def recording_calls() -> Iterator[list[nn.Module]]:
    """Yield a list that takes each module that is called, in order."""
    calls: list[nn.Module] = []
    with nn.modules.module.register_module_forward_pre_hook(lambda layer, _: calls.append(layer)):
        yield calls


def _has_trainable_weights(layer: nn.Module) -> bool:
    return any(weight.requires_grad for weight in layer.parameters(recurse=False))


def _last_layer(model: nn.Module, calls: Sequence[nn.Module]) -> list[nn.Module]:
    """Go by the order of the calls if there were any, as a head may be defined before the body."""
    paths = {layer: path for path, layer in model.named_modules() if _has_trainable_weights(layer)}
    if not paths:
        return []
    path = paths[next(layer for layer in reversed([*paths, *calls]) if layer in paths)]
    # An adapter of peft's, or a parametrisation of torch's, is only a part of the layer that holds it.
    for outer, layer in model.named_modules():
        is_wrapper = "base_layer" in layer._modules or nn.utils.parametrize.is_parametrized(layer)
        if is_wrapper and f"{path}.".startswith(f"{outer}.".lstrip(".")):
            return list(layer.modules())
    return [model.get_submodule(path)]


def local_names(model: nn.Module, keep_local: str | None, calls: Sequence[nn.Module] = ()) -> frozenset[str]:
    """Return the `state_dict` names that stay on each node. `calls` are those of a forward pass, in order."""
    if not keep_local:
        return frozenset()
    if keep_local.lower() in NORMALISATION:
        layers = set(filter(keeps_statistics, model.modules()))
    elif keep_local.lower() in LAST_LAYER:
        layers = set(_last_layer(model, calls))
    else:
        return matching("keep_local", keep_local, model)
    paths = {path for path, layer in model.named_modules(remove_duplicate=False) if layer in layers}
    return frozenset(name for name in model.state_dict() if name.rpartition(".")[0] in paths)
