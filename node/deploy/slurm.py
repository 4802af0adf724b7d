"""Under `srun`, a task's rank picks its node, and the tasks find each other through the shared run folder."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...errors import CoveyError, InputError
from ...topology.graph import listed, quoted
from ...topology.roster import Roster
from ..daemon.addresses import ALLOCATION_FORMAT, EVERYWHERE, Address, address_of, free_ports
from ..files import read_json, write_json
from ..storage.run_folder import RunFolder
from . import surveys
from .hosts import check_reachable

POLL = 0.2


def _number(variable: str) -> int | None:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else None


def tasks() -> int | None:
    """How many this step has. A batch script has a rank too, but no step."""
    return _number("SLURM_STEP_NUM_TASKS")


def is_task() -> bool:
    return tasks() is not None


def _step() -> str:
    return ".".join(os.environ.get(f"SLURM_{key}", "") for key in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))


def cpus() -> int | None:
    return _number("SLURM_CPUS_PER_TASK")


def own_name(roster: Roster) -> str:
    """In a run whose nodes Slurm places."""
    if tasks() != len(roster.names):
        raise InputError(f"the run has {len(roster.names)} nodes, but srun started {tasks()}; give --ntasks to match")
    return roster.names[_number("SLURM_PROCID") or 0]


def own_name_among(roster: Roster, names: Sequence[str]) -> str:
    """In any other run, when the step has a task for each of these nodes."""
    if roster.is_local:
        return names[_number("SLURM_PROCID") or 0]
    here = [name for name in names if Address.parse(roster.member(name).address or "").is_here]
    if (rank := _number("SLURM_LOCALID") or 0) >= len(here):
        raise InputError("this task is not on one of the run's hosts; make the run with `covey init` and no --hosts")
    return here[rank]


def _own_host() -> str:
    """The address at which Slurm itself reaches this machine."""
    node = os.environ["SLURMD_NODENAME"]
    if not shutil.which("scontrol"):
        return node
    shown = subprocess.run(["scontrol", "--oneliner", "show", "node", node], capture_output=True, text=True).stdout
    return match[1] if (match := re.search(r"\bNodeAddr=(\S+)", shown)) else node


def _note(run: RunFolder, name: str) -> dict[str, str]:
    """What that node's task of this same step has written."""
    path = run.node(name).allocation
    note: dict[str, str] = read_json(path, ALLOCATION_FORMAT, "task") if path.exists() else {}
    return note if note.get("step") == _step() else {}


def _await_all(run: RunFolder, roster: Roster, stage: str) -> None:
    patience = run.config().network.join
    deadline, missing = time.monotonic() + patience, list(roster.names)
    while True:
        notes = {name: _note(run, name) for name in missing}
        for name, note in notes.items():
            if "failure" in note:
                raise InputError(f"node {quoted(name)} cannot start: {note['failure']}")
        if not (missing := [name for name, note in notes.items() if stage not in note]):
            return
        if time.monotonic() > deadline:
            raise InputError(f"{listed(missing)} did not get ready in {patience:g} s; is {run.path} on a shared disk?")
        time.sleep(POLL)


def _own_address(roster: Roster, name: str, bind: str | None) -> Address:
    rank, count = roster.names.index(name), len(roster.names)
    port = next(port for port in free_ports() if port % count == rank)  # no two tasks can pick the same
    bound = Address.parse(bind or EVERYWHERE, port)
    return Address.of(_own_host(), bound.port) if bound.is_wildcard else bound


@contextmanager
def meeting(run: RunFolder, roster: Roster, name: str, bind: str | None) -> Iterator[None]:
    """Swap addresses and settle the encoding before the block. If it fails in one task, it fails in all."""
    if not is_task():
        raise InputError(f"{run.path} was made without --hosts; start its nodes with: {run.resuming()}")
    note = {"step": _step(), "address": str(_own_address(roster, name, bind))}
    survey_files = {founder: run.node(founder).path / "survey.json" for founder in roster.remaining_founders}

    def reach(stage: str, text: str = "") -> None:
        note[stage] = text
        write_json(run.node(name).allocation, ALLOCATION_FORMAT, task=note)

    try:
        if run.encoding() is None:
            surveys.write_survey(run, name, survey_files[name])
        reach("placed")
        _await_all(run, roster, "placed")
        check_reachable(Address.parse(address_of(run, member) or "") for member in roster.members)
        with run.locked():
            if run.encoding() is None:
                surveys.agree(run, surveys.read_surveys(run, list(survey_files.values())))
        yield
    except CoveyError as error:
        reach("failure", str(error))
        raise
    reach("ready")
    _await_all(run, roster, "ready")
