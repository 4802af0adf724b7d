"""A workload in one process on one thread, with no framework. Prints the time at which each round ends."""

import sys
import time
from pathlib import Path

import torch
from workloads import WORKLOADS, PlainNode


def main(name: str, folder: str) -> None:
    torch.set_num_threads(1)
    nodes = [PlainNode(name, Path(folder), node) for node in range(WORKLOADS[name].nodes)]
    for _ in range(WORKLOADS[name].rounds):
        for node in nodes:
            node.train()
        mean, *others = (node.model.state_dict() for node in nodes)
        for key, total in mean.items():
            if total.is_floating_point():
                for state in others:
                    total += state[key]
                total /= len(nodes)
        for node in nodes[1:]:
            node.model.load_state_dict(mean)
        accuracy = sum(node.accuracy() for node in nodes) / len(nodes)
        print("round", time.time(), accuracy, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
