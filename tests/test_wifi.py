"""The 802.11 receiver on air that the tests make, and on other people's where that is at hand."""

import hashlib
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from argand.fec.field_codes import to_bits
from argand.io.sigmf.source import SigmfSource
from argand.stream import Samples
from argand.waveform import FrameLayout
from argand.waveform.fields import OfdmSymbols, with_crc
from argand.waveform.wifi import signals, tones
from argand.waveform.wifi.kind import WifiWaveform, signal_symbols
from argand.waveform.wifi.psdu import aggregate, crc8
from argand.waveform.wifi.signals import HT_SIG, L_SIG, HtSignal, legacy_header
from header_support import (
    RATE_HZ,
    WIFI,
    Listener,
    Propagation,
    delivered,
    noise,
    on_air,
    receiver_named,
    wifi_frame,
)
from support import ROOT

RECORDED = sorted((ROOT.parent / "shared" / "wifi").glob("*/truth.json"))


def samples_of(symbols):
    """[time, stream], of any symbols."""
    layout = FrameLayout(
        known=symbols.values * ~symbols.is_data,
        data=symbols.is_data,
        prefix_samples=symbols.prefix_samples,
    )
    return layout.modulate(symbols.values[None])[0]


def through(keys, path, snr_db, frames=4, size=200, seed=0, receiver=None):
    """What was sent, and the packets."""
    rng, waveform = np.random.default_rng(seed), WifiWaveform(mpdu_bytes=size, **keys)
    payloads = [rng.bytes(waveform.payload_bytes) for _ in range(frames)]
    air = on_air([path(frame, rng) for frame in waveform.transmit(payloads)], rng, snr_db)
    return b"".join(payloads), Listener(receiver=receiver)(air)


def test_the_standards_worked_examples():
    """The SIGNAL field of annex I, the CRC of section 19.3.9.4.4, and an empty delimiter."""
    text = "".join(map(str, L_SIG.encode(to_bits(legacy_header(5, 100))[:18])))
    assert text == "110100011010000100000010001111100111000000000000"
    assert crc8(int("1111000100100110000000001110000000"[::-1], 2), 34) == int("10101000"[::-1], 2)
    assert aggregate([b""]) == bytes.fromhex("0000144e")
    short_training = tones.PREAMBLE.samples[1:4] / 8
    np.testing.assert_allclose(
        short_training, [-0.132 + 0.002j, -0.013 - 0.079j, 0.143 - 0.013j], atol=1e-3
    )


@pytest.mark.parametrize("truth", RECORDED, ids=lambda path: path.parent.name)
def test_other_peoples_frames_decode(truth):
    listener, facts = Listener(), json.loads(truth.read_text())
    packets = listener.packets(
        listener.synchroniser.run(SigmfSource([truth.with_name("air.sigmf-meta")]))
    )
    found = Counter(hashlib.sha256(p.payload).hexdigest()[:16] for p in packets if p.crc_ok)
    sent = Counter(frame["sha256"] for frame in facts["frames"] if frame.get("snr_db", 99) > 18)
    assert not sent - found
    assert facts["kind"] == "sweep" or not (facts["complete"] and found - sent)


@st.composite
def formats(draw):
    if draw(st.integers(0, 3)) == 0:
        return {"format": "legacy", "mcs": draw(st.integers(0, 7))}
    mcs = draw(st.integers(0, 31))
    stbc = draw(st.integers(0, 2 if mcs // 8 == 1 else int(mcs < 8)))
    flags = {name: draw(st.booleans()) for name in ("short_guard", "ldpc")}
    return {"mcs": mcs, "stbc": stbc, "mpdus": draw(st.integers(1, 4)), **flags}


@settings(max_examples=60)
@given(formats(), st.integers(1, 900), st.integers(0, 1), st.floats(-0.025, 0.025))
def test_any_format_decodes_on_any_number_of_antennas(keys, size, spare_antennas, cfo):
    streams = 1 + keys["mcs"] // 8
    path = Propagation(streams + spare_antennas, spread_samples=0.5, cfo=cfo)
    sent, packets = through(keys, path, snr_db=50, frames=2, size=size, seed=size)
    assert b"".join(delivered(packets)) == sent and len(packets) == 2 * keys.get("mpdus", 1)
    told = {"format": "ht", "streams": streams} | keys | {"aggregate": keys.get("mpdus", 1) > 1}
    told.pop("mpdus", None)
    assert all(packet.header.items() >= told.items() for packet in packets)
    assert packets[0].sample == pytest.approx(300, abs=5)
    assert packets[0].cfo_hz == pytest.approx(cfo * RATE_HZ, abs=1500)


def test_stbc_gives_one_antenna_the_diversity_of_two():
    path = Propagation(antennas=1, spread_samples=0)
    plain, coded = (
        len(delivered(through({"mcs": 1, "stbc": stbc}, path, 14, frames=300, size=40)[1]))
        for stbc in (0, 1)
    )
    assert 300 - coded < (300 - plain) / 2.5


def test_the_turbo_loop_and_the_neural_estimator_each_deliver_more():
    receivers = receiver_named("ls-lmmse"), receiver_named(rounds=0), receiver_named()
    runs = (through({"mcs": 11}, Propagation(), 11, 150, 100, receiver=each) for each in receivers)
    plain, one_pass, looped = (len(delivered(packets)) for _, packets in runs)
    assert plain + 5 < one_pass < looped - 5


@pytest.mark.parametrize(
    ("keys", "path"),
    [
        ({"mcs": 7, "mpdus": 28}, Propagation(drift_ppm=50)),
        ({"mcs": 7, "mpdus": 28, "short_guard": True}, Propagation(drift_ppm=-80)),
        ({"mcs": 7, "mpdus": 28}, Propagation(walk_radians=0.04)),
        ({"mcs": 12, "mpdus": 32}, Propagation(doppler=60 / RATE_HZ)),
    ],
    ids=["clock", "clock and short guard", "phase", "channel"],
)
def test_the_longest_frames_are_tracked(keys, path):
    sent, packets = through(keys, path, snr_db=33, frames=2, size=1500)
    assert b"".join(delivered(packets)) == sent


def test_a_beamformed_frame_whose_channel_is_not_smooth_decodes():
    rng, waveform = np.random.default_rng(0), WifiWaveform(mcs=4)
    symbols = waveform.frame(payload := rng.bytes(600), 0)
    symbols.values[:, 7:] *= np.exp(2j * np.pi * rng.random(64))
    air = on_air([Propagation()(samples_of(symbols), rng)], rng, snr_db=30)
    assert delivered(Listener()(air)) == [payload]


def crowded(count, rng):
    """Frames with no gap between them, whose levels lie up to 50 dB apart."""
    payloads = [rng.bytes(size) for size in rng.integers(1, 200, count)]
    frames = []
    for n, payload in enumerate(payloads):
        keys = {"format": "legacy", "mcs": n % 8} if n % 3 == 0 else {"mcs": n % 14}
        path = Propagation(spread_samples=0.5, cfo=rng.uniform(-0.01, 0.01))
        frames.append(path(wifi_frame(payload, n, **keys), rng)[:-64] * 10 ** rng.uniform(0, 2.5))
    return payloads, on_air(frames, rng, gap_samples=0)


def test_frames_of_very_different_power_follow_with_no_gap_however_the_stream_is_cut():
    payloads, air = crowded(150, np.random.default_rng(0))
    whole = (listener := Listener())(air)
    assert delivered(whole) == payloads and not listener.counts
    listener, found = Listener(), []
    for first in range(0, len(air), 777):
        found += listener.synchroniser.process(Samples(air[first : first + 777], first))
        for _ in range(1 + (first % 5 == 0)):  # a second flush is a pause
            found += listener.synchroniser.flush()
    in_pieces = listener.packets([*found, *listener.synchroniser.finish()])
    assert [(p.sample, p.payload) for p in in_pieces] == [(p.sample, p.payload) for p in whole]


@pytest.mark.parametrize("level_db", [-30, 0, 30])
@pytest.mark.parametrize("header", [legacy_header(0, 4095), b"\xff\xff\x01"], ids=["false", "bad"])
def test_a_false_or_damaged_header_hides_no_frame(header, level_db):
    rng, path = np.random.default_rng(0), Propagation(spread_samples=0)
    lure = 10 ** (level_db / 20) * path(samples_of(signal_symbols(header)), rng)[:-64]
    real = [path(wifi_frame(bytes([n] * 50), mcs=3), rng) for n in range(3)]
    packets = Listener()(on_air([lure, *real], rng, snr_db=50, gap_samples=0))
    assert delivered(packets) == [bytes([n] * 50) for n in range(3)]


def test_random_headers_cost_bounded_work_and_memory():
    rng, lures = np.random.default_rng(0), []
    for n in range(600):
        value = int(rng.integers(2**34)) & ~(0b11100000 | 3 << 32)
        ht_sig = (value | crc8(value, 34) << 34).to_bytes(6, "little")
        header = [
            rng.bytes(3),
            legacy_header(n % 8, int(rng.integers(4096))),
            legacy_header(0, 99) + ht_sig,
        ]
        lures.append(Propagation()(samples_of(signal_symbols(header[n % 3])), rng))
    listener, air = Listener(), on_air(lures, rng, gap_samples=100)
    found = [*listener.synchroniser.run([Samples(air)])]
    assert sum(len(item.sample) for item in found) + listener.counts.total() == len(lures)
    assert 80 * sum(sum(item.symbols) for item in found) < 3 * len(air)
    assert not delivered(listener.packets(found))


@pytest.mark.parametrize("antennas", [1, 2])
@pytest.mark.parametrize("kind", ["white", "narrow", "tone", "silent", "bursts"])
def test_noise_gives_no_packet(kind, antennas):
    rng, time = np.random.default_rng(0), np.arange(2**20)[:, None]
    air = noise(rng, len(time), antennas)
    air = {
        "white": air,
        "narrow": air + np.roll(air, 1, 0),
        "tone": air + 30 * np.exp(0.4j * time) * (time % 50_000 < 9000),
        "silent": 0 * air,
        "bursts": air * np.where(time % 1000 < 300, 1000, 1),
    }[kind]
    assert Listener()(air.astype(np.complex64)) == []


@pytest.mark.parametrize("fault", ["dc", "tone", "image", "tiny", "huge", "dead antenna"])
def test_a_radios_faults_lose_no_frame(fault):
    rng = np.random.default_rng(0)
    payloads = [rng.bytes(300) for _ in range(60)]
    frames = [Propagation(cfo=0.006)(wifi_frame(each, mcs=4), rng) for each in payloads]
    air = on_air(frames, rng, gap_samples=1500)
    air = {
        "dc": air + 1,
        "tone": air + np.exp(0.7j * np.arange(len(air)))[:, None],
        "image": air + 0.05 * air.conj(),
        "tiny": air * 1e-10,
        "huge": air * 1e8,
        "dead antenna": air * [1, 0],
    }[fault]
    assert delivered(Listener()(air.astype(np.complex64))) == payloads


@pytest.mark.parametrize("fault", ["dc", "noisy antenna"])
def test_weak_frames_between_strong_ones_are_found_in_spite_of(fault):
    rng, path = np.random.default_rng(0), Propagation(spread_samples=0.3, cfo=0.004)
    payloads = [rng.bytes(200) for _ in range(40)]
    frames = [
        path(wifi_frame(p, mcs=2), rng) * (1 if n % 2 else 100) for n, p in enumerate(payloads)
    ]
    air = on_air(frames, rng)
    air = air + 3 if fault == "dc" else np.c_[air[:, 0], 10 * noise(rng, len(air))]
    for piece_samples in (2**40, 1111):
        assert delivered(Listener()(air.astype(np.complex64), piece_samples)) == payloads


def test_a_short_collision_costs_an_aggregate_only_the_mpdus_that_it_hits():
    rng, path = np.random.default_rng(0), Propagation(spread_samples=0)
    (long,) = WifiWaveform(mcs=3, mpdus=16, mpdu_bytes=500).transmit([rng.bytes(8000)])
    air, ack = path(long, rng), 10 * path(wifi_frame(b"ack" * 3, format="legacy"), rng)
    air[5000 : 5000 + len(ack)] += ack
    found = delivered(Listener()(on_air([air], rng)))
    assert found[0] == b"ack" * 3 and len(found) >= 15


def later_format(l_sig, *fields):
    """A preamble, L-SIG, and further SIGNAL fields as pairs of their bits and their axis."""
    layout = tones.legacy_layout(1, 0)
    first = [(L_SIG.encode(to_bits(l_sig)[:18]), 1)] if l_sig else []
    symbols = np.vstack([axis * layout.map(bits) for bits, axis in (*first, *fields)])
    return samples_of(OfdmSymbols.joined(tones.PREAMBLE.symbols, layout.fill(symbols)))


def test_what_is_not_supported_is_counted_by_name():
    def ht_sig(**changes):
        signal = HtSignal(0, 0, 100)._replace(**changes)
        value = sum(part << shift for part, shift in zip(signal, signals._SHIFTS, strict=True))
        return HT_SIG.encode(to_bits((value | crc8(value, 34) << 34).to_bytes(6, "little"))[:42])

    def repeated(length):
        return later_format(
            l_sig := legacy_header(0, length), (L_SIG.encode(to_bits(l_sig)[:18]), 1)
        )

    l_sig, sig = legacy_header(0, 30), ht_sig()
    frames = {
        "unsupported 40 MHz frames": later_format(l_sig, (ht_sig(is_40_mhz=1), 1j)),
        "unsupported frames of unequal modulation": later_format(l_sig, (ht_sig(mcs=40), 1j)),
        "unsupported sounding frames": later_format(l_sig, (ht_sig(psdu_bytes=0), 1j)),
        "unsupported VHT frames": later_format(l_sig, (sig[:48], 1), (sig[48:], 1j)),
        "unsupported HE frames": repeated(31),
        "unsupported EHT frames": repeated(33),
        "unsupported greenfield frames": later_format(b"", (sig, 1j)),
        "damaged headers": later_format(l_sig, (HT_SIG.encode(np.ones(42, np.uint8)), 1j)),
        "frames of more streams than antennas": wifi_frame(bytes(99), mcs=16),
    }
    rng = np.random.default_rng(0)
    for name, frame in frames.items():
        listener = Listener()
        assert listener(on_air([Propagation()(frame, rng)], rng)) == []
        assert listener.counts == {name: 1} and name in listener.synchroniser.explain()


def test_each_mpdu_of_an_aggregate_stands_or_falls_alone():
    mpdus = [with_crc(bytes([n, 0x4E] * 21)) for n in range(5)]
    psdu = bytearray(aggregate([mpdus[0], b"", b"", *mpdus[1:]]))
    psdu[70] ^= 1  # in the second MPDU
    psdu[165] ^= 16  # in the fourth one's delimiter
    body = signals.ht_body(HtSignal(0, 0, len(psdu), aggregate=1))
    found = body.unpack(bytes(2) + bytes(psdu))
    assert [each.crc_ok for each in found] == [True, False, True, False, True]
    assert [each.data for each in found[::2]] == mpdus[::2]


def test_a_recording_that_ends_within_an_aggregate_gives_its_first_mpdus():
    rng, waveform = np.random.default_rng(0), WifiWaveform(mcs=3, mpdus=8, mpdu_bytes=500)
    (frame,) = waveform.transmit([payload := rng.bytes(4000)])
    air = on_air([Propagation()(frame, rng)], rng)[: len(frame) * 5 // 8]
    assert b"".join(delivered(Listener()(air))) == payload[:2000]


@pytest.mark.parametrize("keys", [{"mcs": 12}, {"mcs": 3, "stbc": 1}], ids=str)
def test_the_soft_symbols_are_those_sent_in_their_order(keys):
    rng, waveform = np.random.default_rng(0), WifiWaveform(mpdu_bytes=700, **keys)
    frame, body = waveform.frame(rng.bytes(700), 0), waveform.usual_body
    listener = Listener(receiver=receiver_named(packets_only=False))
    air = on_air([Propagation()(samples_of(frame), rng)], rng, snr_db=45)
    (item,) = listener.equaliser.run(listener.synchroniser.run([Samples(air)]))
    unshifted = tones.shifted(frame, [0, 8]).values[: body.layout.streams, -body.symbols :]
    sent = np.moveaxis(unshifted[..., body.layout.data], 0, -1).ravel()
    np.testing.assert_allclose(
        body.layout.constellation.nearest(item.values.ravel()), sent, atol=1e-5
    )
    np.testing.assert_allclose(
        body.layout.constellation.map(item.llr[0, :, 0] < 0), sent, atol=1e-5
    )


def test_joined_batches_give_the_same_packets():
    payloads, air = crowded(12, np.random.default_rng(1))
    listener, found = Listener(WIFI), []
    for first in range(0, len(air), 5000):
        found += listener.synchroniser.finder.process(Samples(air[first : first + 5000], first))
        found += listener.synchroniser.finder.flush()
    found += listener.synchroniser.finder.finish()
    listener.equaliser.load.max_delay_s = np.inf
    joined, *rest = (replace(item, arrived_s=[1.0] * len(item.sample)) for item in found)
    for item in rest:
        joined = listener.equaliser.join(joined, item)
    assert len(rest) > 2 and delivered(listener.packets([joined])) == payloads
