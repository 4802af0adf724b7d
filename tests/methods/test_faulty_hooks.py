"""A user's hook that is wrong gets an error that names it, and parts cannot lose one another's state."""

import copy
import math
from dataclasses import replace
from itertools import islice

import pytest
import torch

from covey.errors import CoveyError, InputError
from covey.methods.base import Aggregator, Filter, OuterOptimiser, Trainer
from covey.node.storage.state_files import pack_state
from support.federation import Federation
from support.loop_tasks import Plain
from support.toys import Blobs


class Twice(Filter):
    def screen(self, site, updates, aggregate):
        most = max(update.samples for update in updates)
        return aggregate(update for update in updates if update.samples == most)


class CombinesTwice(Aggregator):
    def combine(self, site, updates):
        list(updates)
        return super().combine(site, updates)


class InChunks(Filter, Aggregator):
    def screen(self, site, updates, aggregate):
        return aggregate(iter(self.read(updates)))

    def combine(self, site, updates):
        return super().combine(site, self.read(updates))

    def read(self, updates):
        return [update for chunk in iter(lambda: list(islice(updates, 3)), []) for update in chunk]


class Negative(Aggregator):
    def weigh(self, site, update):
        return -1


class NotANumber(Aggregator):
    def weigh(self, site, update):
        return math.nan


class Scheduled(Plain):
    def optimiser(self, parameters, lr):
        return torch.optim.SGD(parameters, lr), None


class NoModel(Plain):
    def model(self):
        return None


class FunctionAsHead(Plain):
    def head(self, model, parts):
        return self.loss


class DetachedLoss(Blobs):
    def loss(self, outputs, targets):
        return super().loss(outputs, targets).detach()


class DetachedBatch(Plain):
    def run_batch(self, model, batch):
        return model(batch[0]).mean().detach()


class DetachedTrainer(Trainer):
    def loss(self, site, batch):
        return super().loss(site, batch).detach()


class TrainsACopy(Plain):
    def train_round(self, training):
        model = copy.deepcopy(training.model)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for inputs, targets in training.batches:
            self.loss(model(inputs), targets).backward()
            optimiser.step()
        self.hand_back(model, training)

    def hand_back(self, model, training):
        pass


class LoadsItsCopy(TrainsACopy):
    def hand_back(self, model, training):
        training.model.load_state_dict(model.state_dict())


class StateOnSelf(OuterOptimiser):
    def apply(self, site, outcome):
        self.last = outcome


class Counts(Aggregator):
    def combine(self, site, updates):
        return replace(super().combine(site, updates), carried={"mean": site.carried.get("mean", 0) + 1})


class OwnStateOnly(Filter, OuterOptimiser):
    def screen(self, site, updates, aggregate):
        return replace(aggregate(updates), carried={"filter": site.carried.get("filter", 0) + 10})

    def apply(self, site, outcome):
        return replace(outcome, carried={"outer": site.carried.get("outer", 0) + 100})


class CopiesOldState(OuterOptimiser):
    def apply(self, site, outcome):
        return replace(outcome, carried=site.carried | {"outer": site.carried.get("outer", 0) + 100})


def one_round(**classes):
    specs = {key: f"{__file__}:{name}" for key, name in ({"task": "Plain"} | classes).items()}
    return Federation(method="fedavg", nodes=2, **specs).step()


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("filter", "Twice", r"screen .* list\(updates\)"),
        ("aggregator", "CombinesTwice", r"combine .* list\(updates\)"),
        ("aggregator", "Negative", "weigh .* returned -1"),
        ("aggregator", "NotANumber", "weigh .* returned nan"),
        ("task", "Scheduled", "optimiser .* returned a tuple"),
        ("task", "NoModel", "model .* gave None"),
        ("task", "FunctionAsHead", "head .* nn.Module"),
        ("task", "DetachedLoss", "loss .* no trainable weight"),
        ("task", "DetachedBatch", "run_batch .* no trainable weight"),
        ("trainer", "DetachedTrainer", "loss .* no trainable weight"),
    ],
)
def test_the_error_names_the_hook(key, name, message):
    with pytest.raises(InputError, match=rf"^{name}\.{message}"):
        one_round(**{key: name})


def test_reading_the_updates_in_chunks_is_no_second_pass():
    assert one_round(filter="InChunks", aggregator="InChunks").outcomes["0"].used == {"0": 0.5, "1": 0.5}


def test_a_loop_that_leaves_the_model_as_it_was_has_taken_no_step():
    steps = [one_round(task=name).events["0"]["training"]["steps"] for name in ("TrainsACopy", "LoadsItsCopy")]
    assert steps == [0, 2]


def test_state_on_a_part_is_refused_with_where_it_belongs():
    with pytest.raises(AttributeError, match=r"StateOnSelf\.last.*site\.memory"):
        one_round(outer="StateOnSelf")


def test_what_no_checkpoint_can_hold_is_named_by_its_keys():
    with pytest.raises(CoveyError, match=r"a Linear in memory\['own'\]\['net'\]; keep its state_dict\(\)"):
        pack_state({"memory": {"own": {"net": torch.nn.Linear(1, 1)}}})


@pytest.mark.parametrize("outer", ["OwnStateOnly", "CopiesOldState"])
def test_each_part_keeps_its_carried_state(outer):
    run = one_round(filter="OwnStateOnly", aggregator="Counts", outer=outer).step().step()
    assert run.site("0").carried == {"mean": 3, "filter": 30, "outer": 300}
