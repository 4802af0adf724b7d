"""Which tensors are shared, private and frozen, with real workers in one process."""

import copy
import io
import threading

import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn

from covey.errors import InputError
from covey.methods.common.tensors.frozen import (
    FrozenChangedError,
    frozen_candidates,
    mark_frozen,
    marked_frozen,
    with_siblings,
)
from covey.methods.common.tensors.keep_local import local_names, recording_calls
from covey.methods.common.tensors.private_state import PrivateState
from covey.methods.common.tensors.side_effects import SavedTensors
from covey.methods.common.tensors.weights import Binding, Layout
from covey.node.config.schema import Config
from covey.node.learning.preparation import prepare_new
from covey.node.learning.tensor_roles import guess_frozen
from covey.node.storage.layout_migration import LayoutMigration
from covey.node.storage.state_files import read_state, write_state
from covey.settings import SettingError
from support import toys
from support.federation import Federation
from support.frozen_models import Adapted, Late, Stateful
from support.toys import CLASSES, FEATURES, Blobs

BASE = {"base.0.weight", "base.0.bias", "base.2.weight", "base.2.bias", "mask"}


class Queued(nn.Linear):
    """Writes its inputs to a large buffer in every pass."""

    def __init__(self, inputs, classes):
        super().__init__(inputs, classes)
        self.register_buffer("queue", torch.zeros(5000))

    def forward(self, inputs):
        self.queue[0] = inputs.sum()
        return super().forward(inputs)


class Locked(nn.Linear):
    def get_extra_state(self):
        return {"lock": threading.Lock()}


class HeadFirst(nn.Module):
    def __init__(self, inputs, classes):
        super().__init__()
        self.head, self.body = nn.Linear(8, classes), nn.Linear(inputs, 8)

    def forward(self, inputs):
        return self.head(self.body(inputs))


class Chosen(Blobs):
    name = "toy"

    def model(self):
        models = {kind.__name__: kind for kind in (Adapted, Late, Stateful, Queued, Locked, HeadFirst)}
        return models[self.setup.model](FEATURES, CLASSES)


def settings(model, **run):
    return {"task": f"{__file__}:Chosen", "model": model, "method": "fedavg", "nodes": 2, "epochs": 1, "lr": 0.05} | run


def federation(model, **run):
    return Federation(**settings(model, **run))


def test_the_guess_is_what_gets_no_gradient_without_the_statistics_of_layers_that_train():
    assert frozen_candidates(Adapted(3, 2, width=4)) == BASE
    assert frozen_candidates(nn.BatchNorm1d(2, affine=False)) == set()
    assert frozen_candidates(nn.Embedding(2, 2, max_norm=1).requires_grad_(False)) == set()
    assert len(frozen_candidates(nn.BatchNorm1d(2).requires_grad_(False))) == 5


def test_a_change_unfreezes_the_rest_of_its_module_but_not_the_weights_of_a_normalisation():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    assert with_siblings(model, ["0.bias", "1.running_mean"]) == {"0.bias", "0.weight", "1.running_mean"}


@pytest.mark.parametrize(
    "run", [{"compress": "bf16"}, {"method": "trust"}, {"method": "local"}, {"method": "fedmedian", "mode": "leader"}]
)
def test_frozen_tensors_stay_bit_for_bit_and_are_in_no_update_or_snapshot(run):
    group = federation("Adapted", **run)
    built = copy.deepcopy(group.experiment.model.state_dict())
    for name, learner in group.step().restart().step().learners.items():
        assert group.sent[name].offer.size < 30_000
        assert BASE.isdisjoint(learner.snapshot().private["tensors"])
        final = learner.state_dict()
        assert all(final[key].equal(built[key]) for key in BASE) and not final["up.weight"].equal(built["up.weight"])
    assert not group.drops


def test_share_frozen_puts_tensors_back_among_the_shared_ones():
    layout = federation("Adapted", share_frozen="base.0").experiment.first.layout
    assert BASE.intersection(layout.names) == {"base.0.weight", "base.0.bias"}


def test_a_resume_keeps_the_earlier_choice_of_frozen_tensors():
    guess_frozen(model := Adapted(3, 2, width=4), Config(), earlier=["mask", "base.0.bias"])
    assert marked_frozen(model) == {"mask", "base.0.bias"}


class Noted(torch.nn.Linear):
    note = 3.0

    def get_extra_state(self):
        return torch.tensor(self.note)

    def set_extra_state(self, state):
        self.note = float(state)


def test_a_migration_makes_private_what_format_1_kept_in_the_buffer_and_cannot_be_mixed():
    layout = Layout(model := Noted(3, 2))
    Binding(model, (old := layout.with_left_out().empty()).layout).store(old)
    migration = LayoutMigration(old.layout, layout)
    assert migration.private_tensors(old.buffer, {}) == {"_extra_state": 3}
    assert migration.weights(old.buffer).tensors["weight"].equal(model.weight)
    assert migration.buffer(old.buffer) is migration.buffer(old.buffer)


def test_a_frozen_tensor_can_be_looked_up_among_the_weights_but_is_not_one_of_them():
    experiment = federation("Adapted").experiment
    tensors = experiment.first.clone().tensors
    assert tensors["base.0.weight"].data_ptr() == experiment.model.base[0].weight.data_ptr()
    assert BASE.isdisjoint(tensors)
    with pytest.raises(KeyError):
        tensors["base.9.weight"]


def test_peers_compare_only_the_frozen_tensors_that_are_not_local():
    one, other = (Layout(Adapted(3, 2, width=4), lambda name: "base.0" not in name, frozen=BASE) for _ in range(2))
    differing = dict(one.common_digests().items() - other.common_digests().items())
    assert differing.keys() == {"base.2.weight", "base.2.bias"}


def test_a_large_frozen_tensor_is_not_saved_for_undoing():
    mark_frozen(model := Queued(2, 2), ["queue"])
    saved = SavedTensors(model)
    model(torch.ones(1, 2))
    assert saved.restore() == []


def test_a_large_buffer_that_the_first_pass_writes_to_is_shared_and_starts_as_it_was_built():
    assert not federation("Queued").experiment.first.tensors["queue"].any()


def test_a_frozen_tensor_that_changes_late_is_reported_and_survives_a_restart():
    group, warnings = federation("Late", batch_size=16), []
    group.learners["0"].private_state.warn = warnings.append
    assert not group.step().learners["0"].snapshot().private["tensors"]
    teacher = group.step().site("0").model.teacher.weight.clone()
    assert len(warnings) == 1 and "teacher.weight" in warnings[0] and "--share-frozen" in warnings[0]
    assert not teacher.equal(group.experiment.model.teacher.weight)
    assert group.restart().learners["0"].state_dict()["teacher.weight"].equal(teacher)


@pytest.mark.parametrize(("is_private", "value", "why"), [(True, 1.0, "reveal a record"), (False, torch.nan, "NaN")])
def test_a_late_change_that_cannot_be_kept_is_an_error(is_private, value, why):
    model = Queued(2, 2)
    state = PrivateState(model, Layout(model, frozen={"queue"}), is_private)
    model(torch.full((1, 2), value))
    with pytest.raises(FrozenChangedError, match=f"queue.*{why}"):
        state.check_frozen()


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")
def test_extra_sparse_quantised_and_infinite_state_stays_on_the_node_and_survives_a_checkpoint(tmp_path):
    group = federation("Stateful").step()
    assert set(group.experiment.first.layout.names) == {"out.weight", "out.bias"}
    write_state(tmp_path / "state", group.learners["0"].snapshot().private["tensors"])
    peak = group.site("0").model.peaks[0]
    twin = Stateful(FEATURES, CLASSES)
    twin.graph *= 2
    twin.coarse.set_weight_bias(torch.quantize_per_tensor(torch.zeros(FEATURES, FEATURES), 1, 0, torch.qint8), None)
    PrivateState(twin, Layout(twin)).load(read_state(tmp_path / "state"))
    assert twin.seen["samples"] == 64 and twin.seen["never"] == 0
    assert twin.peaks.tolist() == [peak, -torch.inf] and peak > 0
    assert twin.graph.to_dense().equal(torch.eye(FEATURES))
    assert twin.coarse.weight().dequantize().equal(torch.eye(FEATURES))
    assert group.restart().step().site("0").model.seen["samples"] == 128
    assert not group.drops


def test_state_that_needs_pickle_is_refused_by_name():
    with pytest.raises(InputError, match=r"'_extra_state' would need pickle.*lock"):
        federation("Locked")


def test_a_live_model_can_be_saved_and_each_tensor_takes_only_itself_along(tmp_path):
    model = federation("Adapted").step().site("0").model
    save_model(model, tmp_path / "live")
    load_model(twin := Adapted(FEATURES, CLASSES), tmp_path / "live")
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.save(model.out.bias, file := io.BytesIO())
    assert file.tell() < 3000


@pytest.mark.parametrize(
    ("run", "local"),
    [
        ({"method": "fedbn"}, {"1.weight", "1.bias", "1.running_mean", "1.running_var", "1.num_batches_tracked"}),
        ({"method": "fedper"}, {"3.weight", "3.bias"}),
        ({"method": "trust", "keep_local": "head"}, {"3.weight", "3.bias"}),
        ({"method": "fedmedian", "keep_local": r"^0\.w"}, {"0.weight"}),
    ],
)
def test_tensors_that_are_kept_local_differ_between_nodes_and_the_run_learns(run, local):
    group = Federation(task=f"{toys.__file__}:Blobs", nodes=3, rounds=12, **run).run()
    one, other = (group.learners[name].state_dict() for name in "01")
    assert one.keys() - group.experiment.first.layout.names == local
    assert all(not one[name].equal(other[name]) for name in local if one[name].is_floating_point())
    assert group.mean() > 0.75
    assert len(group.events["0"]["used"]) == 3


def test_the_last_layer_is_the_one_that_is_called_last():
    layout = federation("HeadFirst", keep_local="fedper").experiment.first.layout
    assert set(layout.names) == {"body.weight", "body.bias"}


def test_the_last_layer_includes_all_of_its_adapter_or_parametrisation():
    wrapper = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("base_layer", "lora_A", "lora_B")})
    assert len(local_names(nn.Sequential(nn.Linear(2, 2), wrapper), "fedper")) == 3
    model = nn.Sequential(nn.Linear(2, 2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    with recording_calls() as calls:
        model(torch.ones(1, 2))
    assert local_names(model, "fedper", calls) == {name for name in model.state_dict() if name.startswith("1.")}


@pytest.mark.parametrize(
    ("run", "why"),
    [
        ({"keep_local": "nowhere"}, "matches none"),
        ({"keep_local": "."}, "nothing would be shared"),
        ({"keep_local": "("}, "regular expression"),
        ({"method": "fedbn"}, "no normalisation layer"),
        ({"method": "local", "keep_local": "head"}, "shares no tensor anyway"),
        ({"share_frozen": "head"}, "no frozen tensors"),
    ],
)
def test_a_new_run_refuses_a_choice_of_tensors_that_has_no_effect(run, why):
    with pytest.raises(SettingError, match=why):
        prepare_new(Config.parse(settings("HeadFirst", **run)), ["0", "1"])
