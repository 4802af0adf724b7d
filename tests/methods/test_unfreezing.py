"""Parameters that a task's own loop unfreezes after the start."""

import torch
from torch import nn

from support.federation import Federation
from support.loop_tasks import Plain


class Unfreezes(Plain):
    def model(self):
        return nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1))

    def train_round(self, training):
        if training.round == 2:
            training.model[0].requires_grad_(True)
        for inputs, targets in training.batches:
            training.optimiser.zero_grad()
            self.loss(training.model(inputs), targets).backward()
            training.optimiser.step()


def federation(**settings):
    optimiser = {"name": "adamw", "weight_decay": 0.1}
    return Federation(task=f"{__file__}:Unfreezes", method="fedavg", nodes=2, rounds=3, optimiser=optimiser, **settings)


def base(run, name="0"):
    return run.learners[name].state_dict()["0.weight"].clone()


def test_shared_parameters_train_and_mix_once_they_are_unfrozen_even_across_a_restart():
    run = federation(share_frozen="^0")
    first = base(run)
    assert torch.equal(base(run.step()), first)
    assert not torch.equal(base(run.step()), first) and torch.equal(base(run), base(run, "1"))
    assert torch.equal(base(run.restart().step()), base(federation(share_frozen="^0").run()))


def test_unfreezing_without_the_setting_warns_once():
    run, warnings = federation(), []
    run.learners["0"].private_state.warn = warnings.append
    assert run.step() and not warnings
    run.run()
    assert len(warnings) == 1 and "0.bias and 1 other tensor" in warnings[0] and "--share-frozen" in warnings[0]
