"""Models that use `torch.compile` are run without compiling.

The compiler's threads do not survive a fork, and each daemon would compile again for each mode and batch size, which
takes minutes. Importing the compiler takes seconds too, so nothing here imports it.
"""

import os
import sys
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from ...tasks.base import Task


def _disable_compiler() -> None:
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("force_eager")
    else:
        os.environ["TORCH_COMPILE_DISABLE"] = "1"


def build_uncompiled(task: Task) -> nn.Module:
    """Return the task's model, and make `torch.compile` do nothing in this process and its forks."""
    _disable_compiler()  # building may run a layer, to find the size of its output
    model = task.model()
    _disable_compiler()  # under the variable alone, `fullgraph=True` raises an error
    layers = model.modules() if isinstance(model, nn.Module) else ()
    calls = (call for layer in layers for call in (layer.forward, layer._compiled_call_impl))
    if any(hasattr(call, "_torchdynamo_orig_callable") for call in calls):
        task.notices.append("the model uses torch.compile, and is run without compiling")
    return model


def uncompiled() -> AbstractContextManager[object]:
    """Make `torch.compile` do nothing for a while, in a process that may be the user's own."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
