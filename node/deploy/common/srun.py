"""What `srun` tells a task in its environment. A node of any kind of run may be started under it."""

import os


def _number(variable: str) -> int | None:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else None


def tasks() -> int | None:
    """Return the number of tasks in this step, or None outside one. A batch script has a rank, but no step."""
    return _number("SLURM_STEP_NUM_TASKS")


def is_task() -> bool:
    """Return whether `srun` started this process."""
    return tasks() is not None


def allocated_tasks() -> int | None:
    """Return the number of tasks that the job was given."""
    return _number("SLURM_NTASKS")


def rank() -> int:
    """Return this task's rank in its step."""
    return _number("SLURM_PROCID") or 0


def local_rank() -> int:
    """Return this task's rank among those on its machine."""
    return _number("SLURM_LOCALID") or 0


def step() -> str:
    """Return an id that differs for each step, and for each restart of a job."""
    return ".".join(os.environ.get(f"SLURM_{key}", "") for key in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))


def cpus() -> int | None:
    """Return the number of cores that this task was given, if it is a task and that is known."""
    return _number("SLURM_CPUS_PER_TASK") if is_task() else None
