"""The global random generators of torch, NumPy and Python, which dropout and users' datasets draw from."""

import random
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def seed_everything(seed: int, device: torch.device = CPU) -> None:
    """Seed the CPU's global generators, and the device's."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def random_state(device: torch.device = CPU) -> dict[str, Any]:
    """Return the state of the same generators, in values that a checkpoint can hold."""
    name, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tobytes(), *rest),
    }


def set_random_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    """Put back what `random_state` returned."""
    torch.set_rng_state(state["torch"])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
    random.setstate(state["python"])
    name, keys, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
