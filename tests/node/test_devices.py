import os

import pytest
import torch

from covey.errors import InputError
from covey.node.config.schema import Config
from covey.node.learning.preparation import check_settings


def test_the_process_that_will_fork_the_daemons_never_counts_cuda_devices(monkeypatch):
    launcher = os.getpid()
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "0")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: pytest.fail("it did") if os.getpid() == launcher else 2)
    assert check_settings(Config(device="cuda:1")).device == "cuda:1"
    with pytest.raises(InputError, match="this torch sees 2 CUDA devices"):
        check_settings(Config(device="cuda:2"))
