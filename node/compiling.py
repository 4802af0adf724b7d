"""Models that use `torch.compile`."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn


def run_uncompiled(model: nn.Module) -> list[str]:
    """Make `torch.compile` do nothing in this process and its forks. Returns a notice if the model uses it.

    The compiler's threads do not survive a fork, and in each daemon it would compile again for each mode and batch
    size, for minutes in which the node shows no progress.
    """
    if "torch._dynamo" not in sys.modules:  # importing it takes seconds, and only a later call can have need of it
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        return []
    torch.compiler.set_stance("force_eager")
    calls = (call for layer in model.modules() for call in (layer.forward, layer._compiled_call_impl))
    is_compiled = any(hasattr(call, "_torchdynamo_orig_callable") for call in calls)
    return ["the model uses torch.compile, and is run without compiling"] * is_compiled


def uncompiled() -> AbstractContextManager[object]:
    """Make `torch.compile` do nothing for a while, in a process that may be the user's own."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
