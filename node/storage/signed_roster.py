"""The roster as it is stored and passed on: JSON with the operator's signature."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from ...errors import InputError
from ...protocol.messages import MAX_CHUNK
from ...topology.roster import ALLOCATED, DeploymentKind, Roster
from ..files import check_format, read_file
from .keys import SecretKey, is_signed

FORMAT = 2
"""Format 1 lacks `deployment`, which is derived on reading, and the last two fields, whose defaults hold for it."""


class _Header(msgspec.Struct):
    format: int


class _File(_Header):
    signer: str
    signature: str
    roster: msgspec.Raw


class _DeploymentFields(msgspec.Struct):
    deployment: DeploymentKind | None = None
    is_local: bool = True
    """Only in format 1."""


def _decode(body: msgspec.Raw) -> Roster:
    """Decode a roster of any format. The body shows which it is, since the file's `format` is not signed."""
    roster, stored = msgspec.json.decode(body, type=Roster), msgspec.json.decode(body, type=_DeploymentFields)
    if stored.deployment or stored.is_local:
        return roster
    if any(member.login is not None for member in roster.members):
        kind = DeploymentKind.SSH
    elif any(member.address == ALLOCATED for member in roster.members):
        kind = DeploymentKind.SLURM
    else:
        kind = DeploymentKind.BY_HAND
    return msgspec.structs.replace(roster, deployment=kind)


@dataclass(frozen=True)
class SignedRoster:
    roster: Roster
    signer: str
    content: bytes
    """The file as it was signed, in whatever format. This is what is stored and passed to peers."""

    @classmethod
    def sign(cls, roster: Roster, operator: SecretKey) -> "SignedRoster":
        """Sign a roster. Raises `InputError` if it is too large to pass between nodes."""
        body = msgspec.json.encode(roster)
        content = msgspec.json.encode(_File(FORMAT, operator.verifier, operator.sign(body), msgspec.Raw(body))) + b"\n"
        if len(content) > MAX_CHUNK:
            raise InputError("the graph has too many edges to pass between nodes; use `full`, or at most 80,000 edges")
        return cls(roster, operator.verifier, content)

    @classmethod
    def parse(cls, content: bytes, signer: str | None = None) -> "SignedRoster":
        """Decode a roster. Raises `ValueError` unless it is signed, and by `signer` if one is given."""
        try:
            file = msgspec.json.decode(content, type=_File)
            if signer not in (None, file.signer) or not is_signed(bytes(file.roster), file.signature, file.signer):
                raise ValueError("it does not bear the operator's signature")
            return cls(_decode(file.roster), file.signer, content)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"it is not a roster ({error})") from None

    @classmethod
    def load(cls, path: Path, signer: str | None = None) -> "SignedRoster":
        """Read and `parse` a file. Raises `InputError`, with its path, if that fails."""
        content = read_file(path)
        try:
            check_format(path, msgspec.json.decode(content, type=_Header).format, FORMAT)
            return cls.parse(content, signer)
        except (ValueError, msgspec.DecodeError) as error:
            raise InputError(f"{path}: {error}; it cannot be edited by hand, so put the original back") from None
