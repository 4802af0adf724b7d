"""The watchdog on a made-up clock."""

import re
from dataclasses import replace
from itertools import count, cycle

import pytest
import torch
from torch import nn

from covey import activity
from covey.methods.common.optimisers import PlainSgd
from covey.methods.common.training.loop import training_loop
from covey.node.daemon.stacks import pause_advice
from covey.node.daemon.watchdog import Reading, Watchdog

LOOK = 0.25
USERS = (lambda: None).__code__
IN_TORCH = nn.Linear.forward.__code__
IN_LIBRARY = pytest.approx.__code__


def about(seconds):
    """The first look at a computing trainer's stack, after a second, counts as progress."""
    return pytest.approx(seconds + 1, abs=1)


class Trainer:
    def __init__(self, timeout=5.0):
        self.reading, self.stacks, self.peers_step = Reading(0.0, 0, 0.0, 1.0), cycle([[(USERS, 1)]]), None
        self.watchdog = Watchdog(timeout, lambda: next(self.stacks), self.reading)

    def spend(self, seconds, share=0.0, is_at_work=True):
        """Returns after how long it was taken for stuck, or None."""
        for looks in range(1, int(seconds / LOOK) + 1):
            self.reading = replace(self.reading, time=self.reading.time + LOOK, cpu=self.reading.cpu + share * LOOK)
            self.watchdog.check(self.reading, is_at_work, self.peers_step)
            if self.watchdog.stuck:
                return looks * LOOK - LOOK
        return None

    def step(self):
        self.reading = replace(self.reading, steps=self.reading.steps + 1)
        self.watchdog.check(self.reading, True, self.peers_step)

    def train(self, *steps, share=0.0):
        """Complete a training with steps of these lengths, and begin the next."""
        for seconds in steps:
            assert self.spend(seconds, share) is None
            self.step()
        self.watchdog.complete()
        self.watchdog.begin("train")
        return self


@pytest.mark.parametrize(("share", "seconds"), [(0, 20), (0.005, 20), (1, 100)], ids=["blocked", "polling", "spinning"])
def test_a_trainer_with_quick_steps_is_stuck_within_two_minutes(share, seconds):
    assert Trainer().train(0, 0).spend(1000, share) == about(seconds)


@pytest.mark.parametrize(
    ("share", "peers_step", "seconds"), [(0, None, 100), (0, 1, 100), (1, 1, 100), (1, 60, 300), (1, None, 100)]
)
def test_a_first_step_is_compared_with_the_peers(share, peers_step, seconds):
    trainer = Trainer()
    trainer.peers_step = peers_step
    assert trainer.spend(4000, share) == about(seconds)


@pytest.mark.parametrize(
    ("innermost", "seconds"),
    [([(IN_TORCH, 1)], 3600), ([(USERS, 1)], 100), ([(IN_LIBRARY, 1), (IN_LIBRARY, 2)], 100)],
    ids=["one long call of torch", "a spinning layer", "a loop in a library"],
)
def test_only_one_long_call_gets_an_hour_in_a_job_that_no_node_has_completed(innermost, seconds):
    trainer = Trainer()
    trainer.stacks = cycle([[(training_loop.__code__, 1), (IN_TORCH, 1), frame] for frame in innermost])
    assert trainer.spend(4000, share=1) == about(seconds)


@pytest.mark.parametrize(
    ("peers_step", "optimiser_steps", "seconds"), [(1, 0, 100), (None, 1, 100), (None, 0, 3700)], ids=str
)
def test_an_endless_loop_through_torch_in_a_first_training_is_stuck(peers_step, optimiser_steps, seconds):
    trainer = Trainer()
    trainer.peers_step, trainer.reading = peers_step, replace(trainer.reading, optimiser_steps=optimiser_steps)
    trainer.stacks = cycle([[(training_loop.__code__, 1), (IN_TORCH, line), (USERS, 1)] for line in (1, 2)])
    assert trainer.spend(4000, share=1) == pytest.approx(seconds, abs=2)


@pytest.mark.parametrize("seen", [20.1, 105, 3600])
def test_the_advised_timeout_allows_the_pause_that_it_promises(seen):
    timeout, minutes = map(int, re.findall(r"\d+", pause_advice(seen)))
    trainer = Trainer(timeout).train(0)
    assert min(trainer.watchdog.silence_limits(None)) == trainer.spend(1e5) == 60 * minutes > 2 * seen


def test_a_job_that_is_new_gets_time_even_after_quick_steps_in_another():
    trainer = Trainer().train(0)
    trainer.watchdog.begin("score")
    assert trainer.spend(1000) == 100


def test_long_steps_lengthen_the_limit():
    assert Trainer().train(3).spend(1000) == 30
    trainer = Trainer()
    trainer.stacks = cycle([[(IN_TORCH, 1)]])
    assert trainer.train(600, 2000, share=1).spend(20000, share=1) == about(10000)


def test_one_slow_start_is_forgotten():
    assert Trainer().train(60, 0).train(0).spend(1000) == 100


def test_a_higher_timeout_allows_longer_pauses():
    assert Trainer(timeout=100).train(0).spend(1000) == 300


def test_a_trainer_that_recovers_is_allowed_as_long_again():
    trainer = Trainer()
    assert trainer.spend(150) == 100
    trainer.watchdog.complete()
    assert not trainer.watchdog.stuck
    assert trainer.spend(400) is None


def test_waiting_for_updates_or_being_frozen_does_not_count():
    trainer = Trainer().train(0)
    assert trainer.spend(1000, is_at_work=False) is None
    trainer.reading = replace(trainer.reading, time=trainer.reading.time + 1000)
    assert trainer.spend(10) is None


def test_a_fiftieth_of_a_core_is_work_on_a_crowded_machine():
    trainer = Trainer().train(0)
    trainer.reading = replace(trainer.reading, load=50)
    assert trainer.spend(90, share=0.02) is None


@pytest.mark.parametrize(
    ("outer", "inner", "seconds"),
    [(USERS, IN_TORCH, None), (USERS, USERS, 100), (training_loop.__code__, IN_TORCH, 100)],
    ids=["a long validation pass", "a spinning layer", "a batch that never ends"],
)
def test_a_stack_that_moves_through_torch_is_progress_outside_the_built_in_loop(outer, inner, seconds):
    trainer = Trainer().train(0)
    trainer.stacks = cycle([[(outer, 1), (IN_TORCH, 1), (inner, line)] for line in (1, 2)])
    assert trainer.spend(1000, share=1) == (seconds and about(seconds))


def test_a_compiler_that_keeps_reaching_new_functions_is_not_stuck():
    trainer = Trainer().train(0)
    trainer.stacks = ([(training_loop.__code__, 1), (USERS.replace(co_name=f"pass_{n // 99}"), 1)] for n in count())
    assert trainer.spend(1000, share=1) is None


def test_a_step_of_the_plain_optimiser_is_counted():
    before = activity.steps
    PlainSgd([nn.Parameter(torch.zeros(1))], 0.1).step()
    assert activity.steps == before + 1
