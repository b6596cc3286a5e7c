"""PMTs and stream messages against bytes that GNU Radio wrote."""

from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from argand.errors import ArgandError
from argand.io.datatypes import Datatype
from argand.io.zeromq import pmt
from argand.io.zeromq.wire import StreamDecoder, Tag, pack_message, split_header
from support import DATA, cases, joined, mentions

STREAMS, MESSAGES = (
    cases("zmq", kind="stream", outcome="decode"),
    cases("zmq", kind="message", outcome="decode"),
)
REFUSED = cases("zmq", outcome="refuse")


def bodies(case):
    return [(DATA / "zmq" / message["frames"][-1]).read_bytes() for message in case["messages"]]


def read(messages, antennas=2, datatype="cf32_le", tags=None):
    decoder = StreamDecoder(antennas, Datatype(datatype), tags)
    return [run for message in messages for run in decoder.feed(message)] + decoder.release()


def decode(case, tags):
    return read(bodies(case), case["config"]["vlen"], case["config"]["dtype"], tags)


def from_json(described):
    kind, value = described["type"], described.get("value")
    if kind in ("tuple", "vector", "pair"):
        return {"tuple": tuple, "vector": list, "pair": pmt.Pair._make}[kind](map(from_json, value))
    if kind == "dict":
        return {key: from_json(item) for key, item in value.items()}
    if kind.endswith("vector"):
        return np.array(value) @ [1, 1j] if kind[0] == "c" else np.array(value)
    return complex(*value) if kind == "complex" else value


@pytest.mark.parametrize("name", MESSAGES)
def test_pmts_read_and_write_as_gnu_radios_do(name):
    for body, message in zip(bodies(MESSAGES[name]), MESSAGES[name]["messages"], strict=True):
        value = pmt.Reader(body).value()
        np.testing.assert_equal(value, from_json(message["pmt"]))
        assert pmt.serialise(value) == body


@pytest.mark.parametrize("recognise", [False, True])
@pytest.mark.parametrize("name", STREAMS)
def test_streams_give_their_samples_and_losses(name, recognise):
    case = STREAMS[name]
    runs = decode(case, None if recognise else case["config"]["pass_tags"])
    assert (joined(runs) == np.load(DATA / "zmq" / case["samples"])).all()
    jumps = [jump["offset"] - jump["expected_offset"] for jump in case["offset_jumps"]]
    lost = [
        b.first_sample - a.end_sample for a, b in pairwise(runs) if b.first_sample != a.end_sample
    ]
    assert lost == [n for n in jumps if n > 0] + [
        overflow["missing"] for overflow in case["overflows"]
    ]
    assert sum(run.restarted for run in runs) == sum(n < 0 for n in jumps)


@pytest.mark.parametrize(
    "name", [name for name, case in STREAMS.items() if case["config"]["pass_tags"]]
)
def test_tag_headers_read_and_write_as_gnu_radios_do(name):
    for body in bodies(STREAMS[name]):
        offset, tags, payload = split_header(body)
        assert pack_message(np.frombuffer(payload, np.complex64), offset, tags) == body


def test_radio_tags_give_the_rate_and_frequency():
    (run,) = decode(STREAMS["no_clock"], None)
    assert (run.sample_rate_hz, run.frequency_hz) == (2048000, 433920000)


@pytest.mark.parametrize("name", REFUSED)
def test_unfit_messages_are_refused_with_their_cause(name):
    case = REFUSED[name]
    with pytest.raises(ArgandError) as caught:
        decode(case, case["config"]["pass_tags"]) if "config" in case else pmt.Reader(
            *bodies(case)
        ).value()
    assert mentions(caught.value, case)


def test_too_few_antennas_show_in_the_tags_or_else_in_the_offsets():
    with pytest.raises(ArgandError, match="--antennas 4"):
        read(bodies(STREAMS["tags_vlen4"])[:1])
    with pytest.raises(ArgandError, match="--antennas"):
        read(bodies(STREAMS["tags_vlen4"])[1:])


values = st.recursive(
    st.none()
    | st.booleans()
    | st.text(max_size=9)
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3), inner, min_size=1)
    ),
    max_leaves=8,
)


@given(values)
def test_pmts_survive_a_round_trip(value):
    assert pmt.Reader(pmt.serialise(value)).value() == value


@given(
    st.lists(
        st.tuples(
            st.integers(0, 5), st.sampled_from(["rx_time", "rx_rate", "antennas"]) | values, values
        ),
        max_size=4,
    ),
    st.data(),
)
def test_odd_or_damaged_messages_are_read_or_refused_cleanly(tags, data):
    message = bytearray(pack_message(np.ones((4, 2)), 0, [Tag(*tag) for tag in tags]))
    for place in data.draw(st.lists(st.integers(0, len(message) - 1), max_size=3)):
        message[place] = data.draw(st.integers(0, 255))
    with suppress(ArgandError):
        runs = read([bytes(message)], tags=True)
        assert all(a.end_sample <= b.first_sample for a, b in pairwise(runs))


def test_deep_nesting_is_refused():
    with pytest.raises(ArgandError, match="deep"):
        pmt.Reader(b"\x07" * 100_000).value()
