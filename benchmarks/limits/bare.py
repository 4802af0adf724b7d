"""The limits: each job in the fewest library calls, with no checks, logs, checkpoints or protocol."""

import json
from collections.abc import Callable
from pathlib import Path

import nets
import numpy as np
import pyarrow.csv
import torch
import zmq
from PIL import Image
from timing import BATCH, FORKS, RATE, in_step

CHUNK, WINDOW = 2**20, 4


def read_arrays(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(path) as file:
        return torch.from_numpy(file["x"]), torch.from_numpy(file["y"])


def read_table(path: Path) -> None:
    table = pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False))
    np.array([column.to_numpy() for column in table.columns if column.type == "double"], np.float32)


def read_photos(path: Path) -> None:
    files = path.glob("*/*.jpg")
    np.array([np.asarray(Image.open(file).resize((32, 32), Image.Resampling.BILINEAR)) for file in files], np.float32)


def read_logs(run: Path) -> list[object]:
    return [json.loads(line) for log in run.glob("nodes/*/events.jsonl") for line in log.read_bytes().splitlines()]


@torch.no_grad()
def _classify(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(batch) for batch in x.split(256)]).argmax(1)


def classify(net: str, data: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    _classify(getattr(nets, net)().eval(), read_arrays(data)[0])


def training(net: str, data: Path, nodes: int, rounds: int, threads: int) -> float:
    """A round in which each node, in a process of its own, trains on 70% of its share and scores on 20%."""

    def prepare(node: int) -> Callable[[], None]:
        torch.set_num_threads(threads)
        model, (x, y) = getattr(nets, net)(), (each.chunk(nodes)[node] for each in read_arrays(data))
        parameters = list(model.parameters())

        def play() -> None:
            model.train()
            for rows in torch.randperm(len(y) * 7 // 10).split(BATCH):
                gradients = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x[rows]), y[rows]), parameters)
                with torch.no_grad():
                    torch._foreach_add_(parameters, gradients, alpha=-RATE)
            _classify(model.eval(), x[len(y) * 8 // 10 :])

        return play

    return in_step(nodes, rounds, prepare)


def transfer(size: float, transport: str, nodes: int, rounds: int, folder: Path) -> float:
    """A round in which this many bytes go round a ring of sockets, under CURVE if on TCP, and are summed."""
    (public, secret), bound = zmq.curve_keypair(), [FORKS.SimpleQueue() for _ in range(nodes)]
    chunks = max(1, round(size / nodes / CHUNK))
    window = min(WINDOW, chunks)

    def prepare(node: int) -> Callable[[], None]:
        context, length = zmq.Context(), int(size / nodes / chunks / 4)
        pull, push = context.socket(zmq.PULL), context.socket(zmq.PUSH)
        if transport == "tcp":
            pull.curve_server, pull.curve_secretkey = True, secret
            push.curve_serverkey, push.curve_publickey, push.curve_secretkey = public, public, secret
        pull.bind("tcp://127.0.0.1:*" if transport == "tcp" else f"ipc://{folder}/{node}")
        bound[node].put(pull.last_endpoint.decode())
        push.connect(bound[node - 1].get())
        (source, total), received = np.ones((2, chunks, length), np.float32), np.empty(length, np.float32)

        def play() -> None:
            for chunk in range(chunks + window):
                if chunk < chunks:
                    push.send(source[chunk], copy=False)
                if chunk >= window:
                    pull.recv_into(received)
                    total[chunk - window] += received

        return play

    return in_step(nodes, rounds, prepare)
