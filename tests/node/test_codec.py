import numpy as np
import pytest
import torch
from torch import nn

from covey.methods.common.tensors.weights import Binding, Kind, Layout
from covey.node.config.schema import Config
from covey.node.learning.compression import codec as codecs
from covey.node.learning.compression.error_feedback import codec_for
from covey.node.learning.compression.quantisers import TopK
from covey.protocol.wire import Malformed
from covey.settings import SettingError
from support.gated_task import Oddities

SETTINGS = pytest.mark.parametrize("setting", ["bf16", "int8", "topk:0.1"])


def weights_of(model, **extras):
    layout = Layout(model, extras=extras)
    weights = layout.empty()
    Binding(model, layout).store(weights)
    for name, tensor in extras.items():
        weights.tensors[name].copy_(tensor)
    return weights


def trained(weights, step=0.01):
    moved = weights.clone()
    for block in moved.blocks(Kind.TRAINABLE, Kind.STATISTIC, Kind.EXTRA):
        block += step * torch.rand(len(block))
    for block in moved.integers:
        block.fill_(1)
    return moved


@pytest.fixture
def base():
    torch.manual_seed(0)
    model = Oddities()
    model.wide, model.fixed = nn.Linear(301, 103), nn.Linear(40, 9).requires_grad_(False)
    model.double_layer, model.half_layer = nn.Linear(20, 30).double(), nn.Linear(20, 30).half()
    return weights_of(model, extra=torch.randn(40, 40))


@SETTINGS
@pytest.mark.parametrize("span", [1000, codecs.SPAN])
def test_the_receiver_gets_the_senders_bytes_and_statistics_and_integers_exactly(base, setting, span, monkeypatch):
    monkeypatch.setattr(codecs, "SPAN", span)
    codec, update = codec_for(setting, base.layout), trained(base)
    sent, packed = codec.pack(update, base)
    assert len(packed) == codec.size < base.layout.size
    assert codec.unpack(memoryview(bytes(packed)), base.buffer if codec.on_changes else None) == sent.buffer
    for name in ("norm.running_var", "norm.running_mean", "large", "mask", "calls", "waves"):
        assert torch.equal(sent.tensors[name], update.tensors[name])
    torch.testing.assert_close(sent.tensors, update.tensors, rtol=2**-7, atol=0.011 if "topk" in setting else 1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_each_entry_is_within_half_a_level_or_is_smaller_than_all_that_topk_sent(seed):
    random = np.random.default_rng(seed)
    count, fraction = int(random.integers(100, 3000)), random.choice([0.001, 0.1, 0.4, 0.5, 0.7, 1])
    base = weights_of(nn.Linear(count, 1, bias=False))
    base.raw.zero_()
    update, size = base.clone(), 10.0 ** random.integers(-20, 20)
    change = update.vector().copy_(torch.tensor(size * random.standard_t(3, count)))
    span = change.abs().max() * 1.001
    dense, sparse = (codec_for(how, base.layout).pack(update, base)[0].vector() for how in ("int8", f"topk:{fraction}"))
    assert (dense - change).abs().max() <= span / 254
    kept = torch.zeros(count, dtype=bool).index_fill(0, change.abs().topk(int(np.ceil(fraction * count))).indices, True)
    assert (sparse - change)[kept].abs().max() <= span / 14
    assert not sparse[~kept].any()


@pytest.mark.parametrize("setting", ["int8", "topk:0.1"])
def test_a_model_that_did_not_change_arrives_unchanged(base, setting):
    assert codec_for(setting, base.layout).pack(base, base)[0].buffer == base.buffer


def test_topk_leaves_out_no_entry_of_a_bias_or_an_extra(base):
    update = trained(base)
    sent, _ = codec_for("topk:0.01", base.layout).pack(update, base)
    for name in ("wide.bias", "extra"):
        torch.testing.assert_close(sent.tensors[name], update.tensors[name], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("setting", "least"), [("bf16", 1.99), ("int8", 3.9), ("topk:0.4", 10.5), ("topk:0.1", 33), ("topk:0.01", 230)]
)
def test_a_model_shrinks_by_the_documented_factor(setting, least):
    layout = Layout(nn.Linear(1000, 1000))
    assert layout.size / codec_for(setting, layout).size > least


@pytest.mark.parametrize("gibibytes", [3, 5])
def test_a_packed_form_may_pass_two_gibibytes(gibibytes):
    layout = Layout(nn.Linear(2**29, gibibytes, bias=False, device="meta"))
    assert codec_for("bf16", layout).size == gibibytes * 2**30 + 8


@SETTINGS
@pytest.mark.parametrize("name", ["wide.weight", "norm.running_var"])
@pytest.mark.parametrize("number", [float("nan"), -float("inf")])
def test_a_number_that_is_not_finite_is_never_hidden_by_packing(base, setting, name, number):
    update = trained(base)
    update.tensors[name].view(-1)[3] = number
    assert codec_for(setting, base.layout).pack(update, base) is None


@SETTINGS
def test_damaged_bytes_are_refused_or_were_only_padding(base, setting):
    codec, random, reasons = codec_for(setting, base.layout), np.random.default_rng(0), set()
    sent, packed = codec.pack(trained(base), base)
    for trial in range(150):
        damaged = np.frombuffer(packed, np.uint8).copy()
        places = random.integers(len(damaged), size=1 if trial % 10 else len(damaged))
        damaged[places] = random.integers(256, size=len(places))
        try:
            assert codec.unpack(damaged.data, base.buffer) == sent.buffer
        except Malformed as error:
            reasons.add(str(error))
    assert any("checksum" in reason for reason in reasons)
    with pytest.raises(Malformed, match="bytes, not"):
        codec.unpack(packed[1:], base.buffer)


def test_a_place_past_the_end_or_one_too_many_is_refused():
    topk = TopK(0.01)
    record = np.zeros(1, topk.fields(100))[0]
    topk.write(np.eye(100, dtype=np.float32)[99], record)
    assert topk.read(record, 100).argmax() == 99
    record["low"] = 255
    with pytest.raises(Malformed, match="outside the model"):
        topk.read(record, 100)
    record["high"] = 0b11000000
    with pytest.raises(Malformed, match="places for 2 numbers"):
        topk.read(record, 100)


def test_a_change_is_refused_beside_another_base(base):
    codec = codec_for("int8", base.layout)
    sent, packed = codec.pack(trained(base), base)
    with pytest.raises(Malformed, match="checksum"):
        codec.unpack(packed, sent.buffer)


def test_what_cannot_be_made_smaller_crosses_as_it_is():
    assert codec_for("bf16", Layout(nn.Linear(50, 50).bfloat16())) is None
    assert codec_for("int8", Layout(nn.Linear(50, 50), shares=lambda name: False)) is None


@pytest.mark.parametrize(
    ("written", "meant"), [(" INT8 ", "int8"), ("None", None), ("TopK: .10", "topk:0.1"), ("topk:1e-2", "topk:0.01")]
)
def test_the_setting_is_spelt_in_one_way(written, meant):
    assert Config.parse({"compress": written}).compress == meant


@pytest.mark.parametrize("written", ["", "zip", "topk", "topk:0", "topk:10", "topk:nan", "topk:0,1", "int8:0.1"])
def test_a_bad_setting_says_what_is_allowed(written):
    with pytest.raises(SettingError, match=r"compress: should be none, bf16, int8, or topk:FRACTION"):
        Config.parse({"compress": written})
