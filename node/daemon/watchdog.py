"""Tells a stuck trainer from a slow one, by comparing the time since its last progress with the steps seen so far.

A step ends with `note_step`, an optimiser's step or the job itself, so a loop that reports nothing is one long step.
Within a step, a trainer that uses the processor also makes progress whenever its stack shows that it has moved on.
"""

import math
import os
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import activity
from ...methods.common.training.loop import training_loop
from ...protocol.messages import Job
from .stacks import is_installed
from .threads import Stack

SHORT_LIMIT = 20.0
"""Seconds without progress that any trainer is allowed."""
LONG_LIMIT = 100.0
"""The same for one that computes, or does a job for the first time and so may be compiling or filling a cache."""
UNKNOWN_STEP_LIMIT = 3600.0
"""The same for one long call of a library in a job that no node has completed, and for moving through torch."""
MAX_CHECK_GAP = 1.0
"""A longer time between two checks means that the process was frozen or starved, which is not the trainer's fault."""
COMPUTING_SHARE = 0.1
"""A trainer computes if it uses this much of the processor time that the machine's load would leave it."""


@dataclass(frozen=True)
class Reading:
    time: float
    steps: int
    cpu: float
    """Processor seconds used so far by all threads but the event loop's."""
    load: float
    """Runnable processes for each core."""
    optimiser_steps: int = 0


def read_process(cores: int) -> Reading:
    """Measure this process's progress. Call it on the event loop, whose own CPU time is left out."""
    cpu = time.process_time() - time.thread_time()
    return Reading(time.monotonic(), activity.steps, cpu, os.getloadavg()[0] / cores, activity.optimiser_steps)


def count_optimiser_steps() -> None:
    """Count each optimiser step as progress, so that a user's own loop need not call `note_step`."""
    register_optimizer_step_post_hook(lambda *_: activity.note_optimiser_step())


def setup_limits(timeout: float) -> tuple[float, float]:
    """Return `Watchdog.silence_limits` for a daemon that is still setting up, in which the user's code runs too."""
    return max(UNKNOWN_STEP_LIMIT, 3 * timeout), max(LONG_LIMIT, 3 * timeout)


def _place_in_torch(stack: Stack) -> Hashable:
    """The stack down to its innermost frame in torch. It changes as a model runs, but not as one layer spins."""
    depths = [depth for depth, (code, _) in enumerate(stack, 1) if code.co_filename.startswith(torch.__path__[0])]
    return tuple(stack[: max(depths, default=0)])


class Watchdog:
    def __init__(self, timeout: float, stack: Callable[[], Stack], first: Reading) -> None:
        self._short = max(SHORT_LIMIT, 3 * timeout)
        self._long = max(LONG_LIMIT, self._short)
        self._stack, self._first, self._last = stack, first, first
        self.job: Job = "train"
        self._longest_in: dict[Job, float] = {}
        """The longest step of each job, the last time that it was completed."""
        self._longest_now = self._longest_ever = self._step_seconds = 0.0
        self.step()

    @property
    def longest_steps(self) -> dict[Job, int]:
        return {job: math.ceil(seconds) for job, seconds in self._longest_in.items()}

    def begin(self, job: Job) -> None:
        self.job, self._longest_now = job, 0.0

    def complete(self) -> None:
        self.step()
        self._longest_in[self.job] = self._longest_now

    def step(self) -> None:
        self._longest_ever = max(self._longest_ever, self._step_seconds)
        self._longest_now = max(self._longest_now, self._step_seconds)
        self._step_seconds = 0.0
        self._functions_seen: set[CodeType] = set()
        self._place: Hashable = ()
        self._sampled: Stack = []
        self._note_progress()

    def _note_progress(self) -> None:
        self.stuck = False
        self.quiet_seconds = self._quiet_cpu = 0.0
        self._has_stood_still = True

    def _usual(self, peers_step: float | None) -> float:
        return max(self._longest_now, peers_step or 0, *self._longest_in.values())

    def silence_limits(self, peers_step: float | None) -> tuple[float, float]:
        """Return for how long the trainer may hold the interpreter lock: normally, and once the node is to stop."""
        return max(self._long, 5 * self._usual(peers_step)), max(self._short, 2 * self._usual(None))

    def _limit(self, peers_step: float | None, computing: bool) -> float:
        """Seconds without progress after which the trainer is stuck. `peers_step` is their longest in this job."""
        is_new, usual = self.job not in self._longest_in, self._usual(peers_step)
        if computing and not self._knows_job(peers_step) and self._is_in_one_call():
            return max(UNKNOWN_STEP_LIMIT, self._long, 5 * usual)
        base_limit = self._long if is_new or computing else min(self._long, 10 * self._longest_ever)
        return max(self._short, base_limit, 5 * usual)

    def _knows_job(self, peers_step: float | None) -> bool:
        """Whether this node or a peer has shown how long the steps of this job take."""
        has_trained = self.job == "train" and self._last.optimiser_steps > self._first.optimiser_steps
        return has_trained or self.job in self._longest_in or peers_step is not None

    def _is_in_one_call(self) -> bool:
        """Whether a library's native code runs, as in a large model's backward pass, and not a loop in Python."""
        innermost = (Path(code.co_filename) for code, _ in self._sampled[-1:])
        return self._has_stood_still and any(map(is_installed, innermost))

    def check(self, reading: Reading, is_at_work: bool, peers_step: float | None) -> None:
        """Update `stuck`. Call this a few times a second."""
        last, self._last = self._last, reading
        if not is_at_work or reading.steps != last.steps:
            self.step()
            return
        cpu = reading.cpu - last.cpu
        elapsed = min(reading.time - last.time, max(MAX_CHECK_GAP, cpu))
        self._step_seconds += elapsed
        self.quiet_seconds += elapsed
        self._quiet_cpu += cpu * max(1.0, reading.load)
        computing = self._quiet_cpu > COMPUTING_SHARE * self.quiet_seconds
        if computing and self._step_seconds > MAX_CHECK_GAP and self._has_moved(peers_step):
            self._note_progress()
        self.stuck = self.quiet_seconds > self._limit(peers_step, computing)

    def _has_moved(self, peers_step: float | None) -> bool:
        """Whether the trainer is in a function that is new in this step, or has moved on within torch."""
        stack = self._stack()
        self._has_stood_still &= stack == self._sampled
        self._sampled = stack
        functions = {code for code, _ in stack}
        is_new = not functions <= self._functions_seen
        self._functions_seen |= functions
        if self._knows_job(peers_step) and training_loop.__code__ in functions:
            return is_new  # this loop reports each batch, and it is known how long those take
        if self._step_seconds > max(UNKNOWN_STEP_LIMIT, 5 * self._usual(peers_step)):
            return is_new  # an endless loop may call torch too
        last, self._place = self._place, _place_in_torch(stack) or self._place
        return is_new or self._place != last
