"""Times each of Covey's jobs beside its limit, and prints the ratios as Markdown tables.

    python benchmarks/limits [PART...] [METHOD...]

With no names it does every part. Naming methods narrows the `methods` part to those.
"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

import bare
import made_up
import torch
from timing import as_a_program, covey_run, in_a_fork, round_of, run_options, seconds

import covey.node.deploy.common.local_processes  # these two, so that no fork has them to import
import covey.tasks.classify.formats.tables.reader  # noqa: F401
from covey.errors import InputError
from covey.methods.base import Method
from covey.node.config.schema import Config
from covey.node.daemon.process import cores
from covey.node.learning.preparation import prepare
from covey.tasks.common.plugins import built_in_classes

NODES = 4
NETS = ("conv", "transformer")
ROUNDS_BY_SAMPLES = {40: 8, 400: 4}
"""For each node. The small case has more rounds, to be as steady as the large."""
WAYS = list(product(Method.modes, ("ipc", "tcp")))

Row = list[str]
_numbers = count()


class Case(NamedTuple):
    net: str
    data: Path
    nodes: int
    rounds: int


def _new_run(folder: Path) -> Path:
    return folder / f"run-{next(_numbers)}"


def _beside(taken: float, limit: float) -> Row:
    return [f"{taken:.3f}", f"{limit:.3f}", f"{taken / limit:.2f}"]


def compute(folder: Path) -> Iterator[Row]:
    """A compute-bound ResNet with `fedavg`, beside the same steps in as many bare processes."""
    yield ["Nodes", "Round, s", "Bare training, s", "Ratio"]
    for nodes in (cores(), 2 * cores()):
        data, rounds = made_up.samples_for("resnet", 700 * cores(), folder), 4
        options = [*run_options("resnet", data, nodes, rounds), "--method", "fedavg"]
        taken = round_of(covey_run(options, _new_run(folder)), rounds)
        yield [str(nodes), *_beside(taken, bare.training("resnet", data, nodes, rounds, threads=1))]


def methods(folder: Path, names: Sequence[str] = ()) -> Iterator[Row]:
    """A round of 4 nodes as a multiple of bare training, by net and samples a node. A dash is a refusal."""
    cases = [
        Case(net, made_up.samples_for(net, samples * NODES, folder), NODES, rounds)
        for net, (samples, rounds) in product(NETS, ROUNDS_BY_SAMPLES.items())
    ]
    limits = [bare.training(*case, threads=max(1, cores() // NODES)) for case in cases]
    yield ["Method", *(f"{net}, {samples}" for net, samples in product(NETS, ROUNDS_BY_SAMPLES))]
    yield ["bare training", *(f"{limit * 1000:.0f} ms" for limit in limits)]

    def ratios(options: str) -> Iterator[str]:
        for case, limit in zip(cases, limits, strict=True):
            try:
                logs = covey_run([*run_options(*case), *options.split()], _new_run(folder))
                yield f"{round_of(logs, case.rounds) / limit:.2f}"
            except InputError as refusal:
                print(f"{options} on {case.net}: {refusal}", file=sys.stderr)
                yield "-"

    for name in names or built_in_classes(Method):
        if set(row := list(ratios(f"--method {name}"))) != {"-"}:
            yield [f"`{name}`", *row]
    for mode, transport in () if names else WAYS[1:]:
        yield [f"`fedavg`, {mode}, {transport}", *ratios(f"--method fedavg --mode {mode} --transport {transport}")]


def transfer(folder: Path) -> Iterator[Row]:
    """A round of 4 nodes that only exchange, average and score, beside sending and summing as many bytes."""
    yield ["Mode", "Transport", "Transformer", "Sent in a round", "Round, s", "Bare transfer, s", "Ratio"]
    data = made_up.samples_for("transformer", 5 * NODES, folder)
    for (mode, transport), (megabytes, rounds) in product(WAYS, {4: 9, 40: 3}.items()):
        # The last round is left out, as it waits for the result to reach the disk.
        options = run_options(f"transformer_{megabytes}mb", data, NODES, rounds + 1, epochs=0)
        with tempfile.TemporaryDirectory() as scratch:
            logs = covey_run(
                [*options, "--method=fedavg", "--mode", mode, "--transport", transport], Path(scratch, "r")
            )
        sent = sum(log.bytes_sent for log in logs) / (rounds + 1)
        limit = bare.transfer(sent, transport, NODES, rounds, folder)
        yield [mode, transport, f"{megabytes} MB", f"{sent / 1e6:.0f} MB", *_beside(round_of(logs, rounds), limit)]


def loading(folder: Path) -> Iterator[Row]:
    """Reading, checking, splitting and encoding for 10 nodes, beside parsing the files into one array."""
    yield ["Data", "Samples", "Covey, s", "Bare parse, s", "Ratio"]
    formats = {
        "CSV, 102 columns": (made_up.table, bare.read_table, 10_000),
        "npz, 768 floats": (made_up.arrays, bare.read_arrays, 5000),
        "JPEG folders": (made_up.photos, bare.read_photos, 500),
    }
    names = [str(number) for number in range(10)]
    for (kind, (write, read, fewest)), factor in product(formats.items(), (1, 10)):
        data = write(fewest * factor, folder)
        load = partial(prepare, Config(data=str(data), label="label", method="fedavg", model="linear"), names, names)
        yield [kind, f"{fewest * factor:,}", *_beside(in_a_fork(load), in_a_fork(partial(read, data)))]


def _trained(net: str, folder: Path, nodes: int = 2, rounds: int = 1) -> Path:
    options = run_options(net, made_up.samples_for(net, 10 * nodes, folder), nodes, rounds, epochs=0)
    covey_run([*options, "--method=fedavg", "--topology=ring"], run := _new_run(folder))
    return run


def commands(folder: Path) -> Iterator[Row]:
    """Whole commands from a cold start, beside the imports and the work that they cannot do without."""

    def importing(modules: str) -> float:
        # Covey leaves without unloading anything, so the limit does too.
        return min(as_a_program("-c", f"import os, {modules}; os._exit(0)") for _ in range(2))

    def row(command: str, about: str, limit: float, what: str, *arguments: object) -> Row:
        return [f"`{command}`", about, *_beside(as_a_program("-m", "covey.launch", command, *arguments), limit), what]

    yield ["Command", "Input", "Covey, s", "Limit, s", "Ratio", "The limit is"]
    importing(
        "covey.launch, covey.node.deploy.common.local_processes, covey.evaluation.report.page, covey.tasks.classify"
    )  # leaves the bytecode
    with_torch, with_json = importing("torch"), importing("json")
    for nodes in (4, 40):
        data, run = made_up.samples_for("conv", 20 * nodes, folder), _new_run(folder)
        options = [*run_options("conv", data, nodes, 1, epochs=0), "--method=fedavg", "--topology=ring", "--out", run]
        yield row("run", f"{nodes} nodes, one idle round", with_torch, "importing torch", *options)
        yield row("resume", f"{nodes} nodes, one more", with_torch, "importing torch", run, "--rounds=2")
    for net, samples in product(NETS, (1000, 10_000)):
        data, run = made_up.samples_for(net, samples, folder), _trained(net, folder)
        limit = with_torch + in_a_fork(partial(bare.classify, net, data, cores()), tries=1)
        job = f"{net}, {samples:,} samples", limit, "that, and the forward pass"
        yield row("evaluate", *job, run, "--data", data)
        yield row("predict", *job, run, data, "--out", folder / "out.csv")
    for rounds in (20, 200):
        run = _trained("conv", folder, 10, rounds)
        limit = with_json + seconds(partial(bare.read_logs, run))
        yield row("report", f"10 nodes, {rounds} rounds", limit, "starting Python, parsing the logs", run)


PARTS = {part.__name__: part for part in (compute, methods, transfer, loading, commands)}


def main(names: Sequence[str]) -> None:
    torch.set_num_threads(1)  # a thread pool that exists at a fork would hang the child
    if unknown := set(names) - {*PARTS, *built_in_classes(Method)}:
        sys.exit(f"unknown: {', '.join(sorted(unknown))}; name methods, or any of {', '.join(PARTS)}")
    chosen = {name: part for name, part in PARTS.items() if name in names or not names}
    if only := [name for name in names if name not in PARTS]:
        chosen["methods"] = partial(methods, names=only)
    for name, part in chosen.items():
        print(f"{PARTS[name].__doc__}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for number, row in enumerate(part(Path(folder))):
                print("|", " | ".join(row), "|" + ("\n|" + " --- |" * len(row)) * (number == 0), flush=True)
        print()


if __name__ == "__main__":
    main(sys.argv[1:])
