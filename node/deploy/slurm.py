"""Under `srun`, a task's rank picks its node, and the tasks find each other through the shared run folder."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum

from ...errors import CoveyError, InputError
from ...text import printable
from ...topology.graph import Graph, listed, quoted
from ...topology.load import is_shape, load_graph
from ...topology.roster import ALLOCATED, DeploymentKind, Roster
from ..config.node_names import first_graph
from ..config.schema import Config
from ..daemon.addresses import ALLOCATION_FORMAT, EVERYWHERE, Address, address_of, free_ports
from ..files import read_json, write_json
from ..storage.run_folder import RunFolder
from .common import srun, surveys
from .common.cluster import Cluster, Location
from .common.hosts import check_reachable

POLL = 0.2


class Stage(StrEnum):
    """How far a task has got. Each is a key in its allocation file."""

    PLACED = "placed"
    READY = "ready"
    FAILED = "failure"


class Slurm(Cluster):
    kind = DeploymentKind.SLURM

    def place(self, config: Config) -> tuple[Graph, Mapping[str, Location]]:
        if config.nodes is None and is_shape(config.topology) and "{node}" not in config.data:
            graph = load_graph(config.topology, srun.allocated_tasks(), config.seed)
        else:
            graph = first_graph(config)
        return graph, dict.fromkeys(graph.names, (ALLOCATED, None))

    def next_steps(self) -> str:
        count = len(self.run.roster().roster.names)
        return printable(f"start the nodes with: srun --ntasks {count} covey node {self.shell_path}")

    def resume(self, rounds: int | None = None, quiet: bool = False) -> bool:
        raise InputError(f"Slurm starts this run's nodes; go on with `{self.resume_command()}`, which takes --rounds")

    def resume_command(self, rounds: int | None = None) -> str:
        return f"srun covey node {self.shell_path}" + (f" --rounds {rounds}" if rounds else "")

    def assigned_name(self) -> str | None:
        names = self.run.roster().roster.names
        if srun.tasks() not in (None, len(names)):
            raise InputError(f"the run has {len(names)} nodes, but srun started {srun.tasks()}; give --ntasks to match")
        return names[srun.rank()] if srun.is_task() else None

    def naming_advice(self) -> str:
        return "start them with srun"

    @contextmanager
    def joining(self, name: str, bind: str | None) -> Iterator[None]:
        """Exchange addresses and fix the encoding before the block. If the block fails in one task, all fail."""
        run, roster = self.run, self.run.roster(name).roster
        if not srun.is_task():
            raise InputError(f"{run.path} was made without --hosts; start its nodes with: {self.resume_command()}")
        allocation = {"step": srun.step(), "address": str(_own_address(roster, name, bind))}
        survey_files = {founder: run.node(founder).path / "survey.json" for founder in roster.remaining_founders}

        def record(stage: Stage, text: str = "") -> None:
            allocation[stage] = text
            write_json(run.node(name).allocation, ALLOCATION_FORMAT, task=allocation)

        try:
            if run.encoding() is None:
                surveys.write_survey(run, name, survey_files[name])
            record(Stage.PLACED)
            _await_all(run, roster, Stage.PLACED)
            check_reachable(Address.parse(address_of(run, member) or "") for member in roster.members)
            with run.locked():
                if run.encoding() is None:
                    surveys.agree(run, surveys.read_surveys(run, list(survey_files.values())))
            yield
        except CoveyError as error:
            record(Stage.FAILED, str(error))
            raise
        record(Stage.READY)
        _await_all(run, roster, Stage.READY)


def _own_host() -> str:
    """Return the address at which Slurm itself reaches this machine."""
    node = os.environ["SLURMD_NODENAME"]
    if not shutil.which("scontrol"):
        return node
    shown = subprocess.run(["scontrol", "--oneliner", "show", "node", node], capture_output=True, text=True).stdout
    return match[1] if (match := re.search(r"\bNodeAddr=(\S+)", shown)) else node


def _allocation(run: RunFolder, name: str) -> dict[str, str]:
    """Return what that node's task has recorded in this step, which may be nothing yet."""
    path = run.node(name).allocation
    stored: dict[str, str] = read_json(path, ALLOCATION_FORMAT, "task") if path.exists() else {}
    return stored if stored.get("step") == srun.step() else {}


def _await_all(run: RunFolder, roster: Roster, stage: Stage) -> None:
    patience = run.config().network.join
    deadline, missing = time.monotonic() + patience, list(roster.names)
    while True:
        allocations = {name: _allocation(run, name) for name in missing}
        for name, allocation in allocations.items():
            if Stage.FAILED in allocation:
                raise InputError(f"node {quoted(name)} cannot start: {allocation[Stage.FAILED]}")
        if not (missing := [name for name, allocation in allocations.items() if stage not in allocation]):
            return
        if time.monotonic() > deadline:
            raise InputError(f"{listed(missing)} did not get ready in {patience:g} s; is {run.path} on a shared disk?")
        time.sleep(POLL)


def _own_address(roster: Roster, name: str, bind: str | None) -> Address:
    rank, count = roster.names.index(name), len(roster.names)
    port = next(port for port in free_ports() if port % count == rank)  # no two tasks can pick the same
    bound = Address.parse(bind or EVERYWHERE, port)
    return Address.of(_own_host(), bound.port) if bound.is_wildcard else bound
