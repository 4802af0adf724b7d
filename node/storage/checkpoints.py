"""A node's files for going on after a stop or a crash: numbered checkpoints, its vote and the last outcome."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from msgspec.structs import astuple
from torch import Tensor

from ...errors import CoveyError, InputError
from ...methods.common.weights import Kind, Layout, Weights
from ...protocol.effects import Blob, RecordVote
from ...protocol.messages import Offer
from ...protocol.rules import Saved
from ..files import read_json, write_json
from .run_folder import NodeFolder
from .saved_models import DAMAGE, checkpoint_files
from .snapshots import Snapshot
from .state_files import new_buffer, read_state, write_state
from .tensor_files import open_tensors, write_tensors

VOTE_FORMAT = 1
MODEL_FORMAT = 2
"""Format 2 states the model's round."""


@dataclass(frozen=True)
class Checkpoint:
    learner: Snapshot
    protocol: Saved

    @property
    def round(self) -> int:
        """The last round that the node had finished."""
        return self.protocol.adopted.offer.round


def model_in(snapshot: Snapshot) -> dict[str, Tensor]:
    """The `state_dict` of the model that the learner last adopted, on the CPU."""
    weights = snapshot.start
    shared = (name for slot in weights.layout.slots if slot.kind != Kind.EXTRA for name in slot.names)
    private = {name: tensor.cpu() for name, tensor in snapshot.private["tensors"].items()}
    return {name: weights.tensors[name] for name in shared} | private


def save_model(path: Path, state: Mapping[str, Tensor], about: dict[str, Any]) -> None:
    """Tied tensors are written under each of their names, so that the user's class loads the file strictly."""
    tensors, written_to = {}, 0
    for name, tensor in sorted(state.items(), key=lambda item: item[1].data_ptr()):
        if tensor.is_contiguous() and tensor.numel() and tensor.data_ptr() >= written_to:
            tensors[name], written_to = tensor, tensor.data_ptr() + tensor.nbytes
        else:
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
    write_tensors(path, tensors, {"format": MODEL_FORMAT, **about})


def load_model(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with open_tensors(path, MODEL_FORMAT) as (about, tensors):
            return about, {name: tensor.clone() for name, tensor in tensors.items()}
    except DAMAGE as error:
        raise InputError(f"{path} cannot be read as a model: {error}") from None


def _flatten(blob: Blob) -> list[Any]:
    return [astuple(blob.whole().offer), blob.data, blob.metadata]


def _blob(flat: list[Any]) -> Blob:
    return Blob(Offer(*flat[0]), flat[1], flat[2])


class Checkpoints:
    """Keeps the newest checkpoint and the good one before it."""

    def __init__(
        self,
        folder: NodeFolder,
        layout: Layout,
        device: str,
        rounds: float = float("inf"),
        on_load: Callable[[Checkpoint], None] = lambda checkpoint: None,
    ) -> None:
        self._folder, self._layout, self._device = folder.path, layout, device
        self._rounds, self._on_load = rounds, on_load
        self._shape = xxhash.xxh3_128_hexdigest(json.dumps(layout.describe()).encode())
        self._vote_file = folder.path / "vote.json"
        self._outcome_file = folder.path / "outcome.safetensors"
        self._good: Path | None = None

    def _write(self, path: Path, state: Any) -> None:
        write_state(path, [self._shape, state])

    def _allocate(self, size: int) -> memoryview:
        return self._layout.allocate() if size == self._layout.size else new_buffer(size)

    def _read_state(self, path: Path) -> Any:
        shape, state = read_state(path, self._device, self._allocate)
        if shape != self._shape:
            raise InputError(
                f"{path}: it was written for a model of another shape; put the run's model back, "
                "with the version of any library that builds it"
            )
        return state

    def save(self, checkpoint: Checkpoint) -> None:
        learner, saved = checkpoint.learner, checkpoint.protocol
        state = {
            "learner": [learner.start.buffer, learner.weights.buffer, learner.private],
            "unsent": {key: weights.buffer for key, weights in learner.unsent.items()},
            "adopted": _flatten(saved.adopted),
            "updates": [_flatten(update) for update in saved.updates],
            "skip": sorted(saved.skip),
            "held": saved.held and _flatten(saved.held),
            "held_term": saved.held_term,
            "base": saved.base and _flatten(saved.base),
        }
        older = checkpoint_files(self._folder)
        path = self._folder / f"checkpoint-{max(older, default=0) + 1:06}.safetensors"
        self._write(path, state)
        self._outcome_file.unlink(missing_ok=True)
        for old in set(older.values()) - {self._good}:
            old.unlink()
        self._good = path

    def _read(self, path: Path) -> Checkpoint:
        state = self._read_state(path)
        start, weights, private = state["learner"]
        unsent = {key: Weights(self._layout, buffer) for key, buffer in state["unsent"].items()}
        updates = tuple(map(_blob, state["updates"]))
        held, base = (state[key] and _blob(state[key]) for key in ("held", "base"))
        return Checkpoint(
            Snapshot(Weights(self._layout, start), Weights(self._layout, weights), private, unsent),
            Saved(_blob(state["adopted"]), updates, frozenset(state["skip"]), held, state["held_term"], base),
        )

    def load(self, on_damage: Callable[[Path, str], None]) -> Checkpoint | None:
        """The newest checkpoint that is whole. Before the first one comes the start of the run."""
        files = checkpoint_files(self._folder)
        for path in files.values():
            try:
                checkpoint = self._read(path)
            except DAMAGE as error:
                on_damage(path, str(error))
            else:
                self._good = path
                self._on_load(checkpoint)
                return checkpoint
        if files and 1 not in files:
            raise CoveyError(f"every checkpoint in {self._folder} is damaged; delete them to start this node afresh")
        return None

    def save_outcome(self, outcome: Blob, term: int) -> None:
        """The whole run waits for this, so it is one model and not a checkpoint's three. The next checkpoint has it."""
        self._write(self._outcome_file, [_flatten(outcome), term])

    def with_outcome(self, saved: Saved, on_damage: Callable[[Path, str], None]) -> Saved:
        """Add the stored outcome. One past the run's total is left out: the total was lowered before it was adopted."""
        try:
            if self._outcome_file.exists():
                flat, term = self._read_state(self._outcome_file)
                saved = saved.holding(_blob(flat), term)
        except DAMAGE as error:
            on_damage(self._outcome_file, str(error))
        return replace(saved, held=None) if saved.held and saved.held.offer.round > self._rounds else saved

    def save_vote(self, vote: RecordVote) -> None:
        write_json(self._vote_file, VOTE_FORMAT, vote=[vote.term, vote.voted_for])

    def load_vote(self) -> RecordVote:
        return RecordVote(*(read_json(self._vote_file, VOTE_FORMAT, "vote") if self._vote_file.exists() else (0, None)))
