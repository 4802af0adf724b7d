"""Networks from the `transformers` library, by their name on the Hugging Face Hub or from a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from ...errors import InputError, missing_extra

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@contextmanager
def library(source: str) -> Iterator[ModuleType]:
    """`transformers`, made quiet, with its errors put in one line."""
    try:
        import transformers
    except ImportError:
        raise missing_extra(source, "reid") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {source}: {reason} (--model also takes a folder that holds a copy)") from None


def load_weights(kind: Any, source: str, **options: Any) -> Any:
    """A network whose every tensor came from the source, which the library alone does not promise."""
    network, loading = kind.from_pretrained(
        source, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise InputError(f"{source} lacks {len(missing)} of the network's tensors, such as {missing[0]}")
    return network
