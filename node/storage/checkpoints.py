"""A node's files for going on after a stop or a crash: numbered checkpoints, its vote and the last outcome.

A checkpoint is a safetensors file. The structure round its tensors is JSON in the metadata, beside a checksum of both.
"""

import base64
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from msgspec.structs import astuple
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...errors import CoveyError, InputError
from ...methods.common.weights import Kind, Layout, Weights
from ...protocol.effects import Blob, RecordVote
from ...protocol.messages import Offer
from ...protocol.rules import Saved
from ..files import check_format, read_json, replacing, write_json
from ..learning.learner import Snapshot
from .run_folder import NodeFolder
from .saved_models import DAMAGE, checkpoint_files

FORMAT = 1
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


class _Packer:
    """Turns nested values into JSON and a table of tensors. JSON objects are only ever its own tags."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.tensors: dict[str, Tensor] = {}

    def _store(self, key: str, tensor: Tensor) -> str:
        self.tensors[key] = tensor
        return key

    def pack(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.pack(item) for item in value]
            case tuple():
                return {"tuple": self.pack(list(value))}
            case dict():
                return {"map": [[self.pack(key), self.pack(item)] for key, item in value.items()]}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case Tensor():
                tensor = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
                return {"tensor": self._store(f"tensor-{len(self.tensors)}", tensor), "cuda": value.is_cuda}
            case memoryview():  # one buffer is often in several roles, and is stored once
                return {"weights": self._store(f"weights-{id(value.obj)}", Weights(self._layout, value).raw)}
        raise CoveyError(f"a checkpoint cannot hold a {type(value).__name__}; keep only tensors and JSON values")


class _Unpacker:
    def __init__(self, layout: Layout, tensors: dict[str, Tensor], device: str) -> None:
        self._layout, self._tensors, self._device = layout, tensors, device
        self._buffers: dict[str, memoryview] = {}

    def __call__(self, tagged: dict[str, Any]) -> Any:
        match tagged:
            case {"tuple": items}:
                return tuple(items)
            case {"map": pairs}:
                return dict(pairs)
            case {"bytes": text}:
                return base64.b64decode(text)
            case {"tensor": key, "cuda": cuda}:
                return self._tensors[key].to(self._device if cuda else "cpu", copy=True)
        if (key := tagged["weights"]) not in self._buffers:
            weights = self._layout.empty()
            weights.raw.copy_(self._tensors[key])
            self._buffers[key] = weights.buffer
        return self._buffers[key]


def _checksum(structure: str, tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128(structure.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key}{tensor.dtype}{tensor.shape}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    with replacing(path) as temporary:
        mode = temporary.stat().st_mode
        try:
            # A single key, as the library orders several at random and equal models should be equal files.
            save_file(tensors, temporary, {"covey": json.dumps(metadata)})
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from None
        temporary.chmod(mode)


def save_model(path: Path, state: Mapping[str, Tensor], about: dict[str, Any]) -> None:
    """Tied tensors are written under each of their names, so that the user's class loads the file strictly."""
    tensors, written_to = {}, 0
    for name, tensor in sorted(state.items(), key=lambda item: item[1].data_ptr()):
        if tensor.is_contiguous() and tensor.numel() and tensor.data_ptr() >= written_to:
            tensors[name], written_to = tensor, tensor.data_ptr() + tensor.nbytes
        else:
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
    _save_tensors(path, tensors, {"format": MODEL_FORMAT, **about})


@contextmanager
def _opened(path: Path, newest: int) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["covey"])
        check_format(path, metadata["format"], newest)
        yield metadata, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def load_model(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with _opened(path, MODEL_FORMAT) as (about, tensors):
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
        packer = _Packer(self._layout)
        structure = json.dumps([self._shape, packer.pack(state)])
        metadata = {"format": FORMAT, "structure": structure, "checksum": _checksum(structure, packer.tensors)}
        _save_tensors(path, packer.tensors, metadata)

    def _read_state(self, path: Path) -> Any:
        with _opened(path, FORMAT) as (metadata, tensors):
            if _checksum(metadata["structure"], tensors) != metadata["checksum"]:
                raise ValueError("its checksum does not match")
            if json.loads(metadata["structure"])[0] != self._shape:
                raise InputError(
                    f"{path}: it was written for a model of another shape; put the run's model back, "
                    "with the version of any library that builds it"
                )
            return json.loads(metadata["structure"], object_hook=_Unpacker(self._layout, tensors, self._device))[1]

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
        write_json(self._vote_file, FORMAT, vote=[vote.term, vote.voted_for])

    def load_vote(self) -> RecordVote:
        return RecordVote(*(read_json(self._vote_file, FORMAT, "vote") if self._vote_file.exists() else (0, None)))
