"""Ways to time work. A fork of this process starts with its imports done and with nothing else warm."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from covey import launch
from covey.errors import InputError
from covey.evaluation.curves import NodeLog
from covey.node.storage.run_folder import RunFolder

FORKS = multiprocessing.get_context("fork")
BATCH, RATE = 32, 0.05


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _finish(processes: Sequence[Any]) -> None:
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("a timed process failed")


def in_step(processes: int, rounds: int, prepare: Callable[[int], Callable[[], object]]) -> float:
    """The seconds of a round in which each process does what `prepare` gave it. The first round is not counted."""
    barrier, ends = FORKS.Barrier(processes), FORKS.Array("d", rounds)

    def work(number: int) -> None:
        play = prepare(number)
        for round in range(rounds):
            play()
            if barrier.wait(120) == 0:
                ends[round] = time.time()

    _finish([FORKS.Process(target=work, args=[number]) for number in range(processes)])
    return (ends[rounds - 1] - ends[0]) / (rounds - 1)


def in_a_fork(work: Callable[[], object], tries: int = 2) -> float:
    """The seconds of the quickest try."""
    taken = FORKS.Array("d", tries)

    def attempt(number: int) -> None:
        taken[number] = seconds(work)

    for number in range(tries):
        _finish([FORKS.Process(target=attempt, args=[number])])
    return min(taken)


def as_a_program(*arguments: object) -> float:
    """The seconds of a fresh Python with these arguments. It keeps bytecode, as an installed package has it."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return seconds(lambda: subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL))


def run_options(net: str, data: Path, nodes: int, rounds: int, epochs: int = 1) -> list[str]:
    options = f"--nodes {nodes} --rounds {rounds} --epochs {epochs} --batch-size {BATCH} --lr {RATE}"
    return [*options.split(), "--data", str(data), "--model", f"{Path(__file__).with_name('nets.py')}:{net}"]


def covey_run(options: Iterable[str], out: Path) -> list[NodeLog]:
    """`covey run` in a fork. Raises `InputError` if it refuses the options."""

    def run() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        sys.argv[1:] = ["run", *options, "--out", str(out)]
        launch.main()

    errors, process = out.with_name("errors.txt"), FORKS.Process(target=run)
    process.start()
    process.join()
    if process.exitcode:
        raise (InputError if process.exitcode == InputError.exit_status else RuntimeError)(errors.read_text().strip())
    folder = RunFolder(out)
    return [NodeLog.read(folder, name) for name in folder.roster().roster.names]


def round_of(logs: Sequence[NodeLog], last: int) -> float:
    """The mean seconds of rounds 2 to `last`."""
    first_end, last_end = (max(log.rounds[round]["time"] for log in logs if round in log.rounds) for round in (1, last))
    return (last_end - first_end) / (last - 1)
