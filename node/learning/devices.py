"""Checks that a device is there, without spoiling CUDA for the daemons that will be forked."""

import os

import torch

from ...settings import SettingError
from ..config.schema import Config


def _count_in_a_child() -> int:
    """Counting starts CUDA on a MIG device or without NVML, and no process forked after that could use it."""
    if (pid := os.fork()) == 0:
        count = 0
        try:
            count = min(torch.cuda.device_count(), 255)
        finally:
            os._exit(count)
    return max(0, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def check_device(device: str, before_fork: bool = False) -> None:
    """Raise `SettingError` unless torch can use this device."""
    if Config.parse({"device": device}).device == "cpu":
        return
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # for a user's file that calls `is_available` on import
    count = _count_in_a_child() if before_fork and not torch.cuda.is_initialized() else torch.cuda.device_count()
    if (torch.device(device).index or 0) >= count:
        raise SettingError("device", f"{device} is not there: this torch sees {count} CUDA devices; use --device cpu")
