import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.protocol import wire
from covey.protocol.messages import Envelope, Hello, Report, Setup
from support.envelopes import SAMPLES, check_decoding

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
VERSION = bytes([wire.VERSION])
REPORT = VERSION + b"\x95\xa0\x00\x00\x00\x92\x08\x81\xa1a"
"""A report, up to the value of its one entry."""

words = st.text("a é\0", max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | words | st.binary(),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(words, inner, max_size=5),
    max_leaves=10,
)


@pytest.mark.parametrize("envelope", SAMPLES, ids=lambda envelope: type(envelope.message).__name__)
def test_a_message_survives_the_wire_and_no_part_of_one_passes_for_it(envelope):
    header = wire.encode(envelope)
    assert check_decoding(header) == envelope
    assert all(check_decoding(header[:length]) is None for length in range(len(header)))
    assert check_decoding(header + b"\0") is None


@seeded
@given(st.binary(max_size=300))
def test_any_bytes_are_decoded_or_refused(content):
    check_decoding(VERSION + content)


@seeded
@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.integers(1, 500), st.binary(max_size=4)), max_size=4))
def test_a_damaged_message_is_decoded_or_refused(envelope, edits):
    header = bytearray(wire.encode(envelope))
    for place, replacement in edits:
        header[place % len(header) : place % len(header) + 1] = replacement
    check_decoding(bytes(header))


@seeded
@given(st.sampled_from(SAMPLES), st.integers(0, 20), values)
def test_any_value_in_any_field_is_decoded_or_refused(envelope, place, value):
    fields = wire.unpack(wire.pack(envelope))
    owner = fields if place < 4 else fields[4]
    owner[place % len(owner)] = value
    check_decoding(VERSION + msgpack.packb(fields))


@pytest.mark.parametrize(
    "header",
    [
        pytest.param(VERSION + b"\xdd\xff\xff\xff\xff", id="an array of four billion"),
        pytest.param(VERSION + b"\xc6\xff\xff\xff\xff", id="four gigabytes"),
        pytest.param(VERSION + b"\xdc\x40\x00" * 1000 + bytes(20000), id="long arrays that are only announced"),
        pytest.param(VERSION + b"\x91" * 100_000, id="deep arrays"),
        pytest.param(REPORT + b"\x91" * 100 + b"\0", id="deep notes"),
        pytest.param(REPORT + b"\xd4\x01\x01", id="an extension"),
        pytest.param(REPORT + b"\xd6\xff\0\0\0\1", id="a timestamp"),
        pytest.param(VERSION + bytes(wire.MAX_HEADER), id="too long"),
    ],
)
def test_a_hostile_header_is_refused_in_little_memory(header):
    assert check_decoding(header) is None


def test_the_costliest_header_stays_within_the_bound():
    assert check_decoding(wire.encode(Envelope("", 0, 0, 0, Report({"a": [[{}] * wire.MAX_ITEMS] * 4})))) is not None


def test_another_version_is_named():
    with pytest.raises(wire.OtherVersion, match="version 200"):
        wire.decode(b"\xc8anything")


def test_a_header_that_the_peer_would_drop_is_never_sent():
    with pytest.raises(ValueError, match="over the limit"):
        wire.encode(Envelope("0", 0, 0, 0, Hello("", setup=Setup("b" * wire.MAX_HEADER))))
