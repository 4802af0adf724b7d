"""Decides which of a model's tensors are shared, private and frozen, and takes the first shared weights."""

from collections.abc import Collection, Sequence

from torch import nn

from ...errors import InputError
from ...methods.common.tensors.frozen import frozen_candidates, is_dense, mark_frozen, marked_frozen, with_siblings
from ...methods.common.tensors.keep_local import LAST_LAYER, NORMALISATION, local_names, matching
from ...methods.common.tensors.weights import Binding, Kind, Layout, Weights
from ...methods.composition.strategy import Strategy
from ...settings import SettingError
from ..config.schema import Config
from ..config.unused import Unused
from ..storage.state_files import UnstorableError, pack_state


def guess_frozen(
    model: nn.Module, config: Config, changing: Collection[str] = (), earlier: Collection[str] | None = None
) -> None:
    """Mark the tensors that seem frozen, except those that `share_frozen` matches or a trial has seen `changing`.

    A node that resumes keeps the `earlier` choice, which its checkpoints and its peers rely on.
    """
    candidates = frozen_candidates(model)
    candidates = candidates if earlier is None else candidates.intersection(earlier)
    shared = matching("share_frozen", config.share_frozen, model) if config.share_frozen else frozenset()
    mark_frozen(model, candidates - shared - with_siblings(model, changing))


def _check_storable(model: nn.Module) -> None:
    for name, entry in model.state_dict().items():
        if nn.parameter.is_lazy(entry):
            raise InputError(f"the model's {name} is lazy, and no forward pass gives it a size; remove that layer")
        try:
            pack_state(None if is_dense(entry) else entry)
        except UnstorableError as error:
            raise InputError(f"the model's state {name!r} would need pickle, which Covey never uses: {error}") from None


def first_weights(
    model: nn.Module, config: Config, strategy: Strategy, calls: Sequence[nn.Module], notices: list[str]
) -> Weights:
    """Lay out the tensors that are neither kept local nor marked as frozen, and make the model a view of them.

    `calls` are the modules that a forward pass called. Raises `InputError` if the model is not finite, or has state
    that no checkpoint can hold.
    """
    _check_storable(model)
    local = local_names(model, config.keep_local, calls)
    extras = strategy.extras(model)
    layout = Layout(model, lambda name: name not in local and strategy.shares(name), extras, marked_frozen(model))
    mark_frozen(model, layout.frozen)
    if local and (config.keep_local or "").lower() in LAST_LAYER:
        state = {name: entry for name, entry in model.state_dict(keep_vars=True).items() if is_dense(entry)}
        kept = {id(state[name]) for name in local & state.keys()}
        tied = [name for name, tensor in state.items() if id(tensor) in kept and name not in local]
        also = f"; and, as they are tied to it, {', '.join(sorted(tied))}" if tied else ""
        notices.append(f"each node keeps its own last layer: {', '.join(sorted(local))}{also}")
    if not layout.names and not local and any(map(strategy.shares, layout.frozen)):
        notices.append("every tensor of the model is frozen, so the nodes have nothing to share")
    first, binding = layout.empty(), Binding(model, layout)
    binding.store(first)
    binding.load(first)
    for name, tensor in extras.items():
        first.tensors[name].copy_(tensor)
    if fault := first.fault():
        raise InputError(f"the model is unusable before any training: {fault}")
    return first


def _examples(names: Sequence[str]) -> str:
    return f"whose names end with {', '.join(names[-4:])}"


def _why_keep_local_is_unused(keep_local: str, model: nn.Module, strategy: Strategy, layout: Layout) -> str | None:
    names = list(model.state_dict())
    if not any(map(strategy.shares, names)):
        return f"{strategy.method.name} shares no tensor anyway"
    if not local_names(model, keep_local):
        if keep_local.lower() in NORMALISATION:
            return "the model has no normalisation layer that keeps statistics, such as BatchNorm"
        if keep_local.lower() in LAST_LAYER:
            return "the model has no layer with trainable weights"
        return f"it matches none of the model's tensors, {_examples(names)}"
    if not any(slot.kind in (Kind.TRAINABLE, Kind.STATISTIC) for slot in layout.slots):
        return "it keeps every tensor that trains on the node, so nothing would be shared; that is --method local"
    return None


def _why_share_frozen_is_unused(share_frozen: str, model: nn.Module) -> str | None:
    if not (candidates := frozen_candidates(model)):
        return "the model has no frozen tensors"
    if candidates.isdisjoint(matching("share_frozen", share_frozen, model)):
        return f"it matches none of the model's frozen tensors, {_examples(sorted(candidates))}"
    return None


def unused_role_settings(config: Config, model: nn.Module, strategy: Strategy, layout: Layout) -> Unused:
    """Return `keep_local` and `share_frozen` if a new run must refuse them, each with the reason."""
    reasons = {
        "keep_local": config.keep_local and _why_keep_local_is_unused(config.keep_local, model, strategy, layout),
        "share_frozen": config.share_frozen and _why_share_frozen_is_unused(config.share_frozen, model),
    }
    if reasons["keep_local"] and strategy.method.defaults.get("keep_local") == config.keep_local:
        raise SettingError("method", f"{config.method} does not suit this model, as {reasons['keep_local']}")
    return {key: why for key, why in reasons.items() if why}
