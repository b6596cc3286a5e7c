"""What the receiver shows of each frame: its channel, soft bits, symbols and EVM."""

import json

import numpy as np
import pytest
import sigmf
import torch
import zmq

import argand
from argand.errors import ArgandError
from argand.graphs import Graph
from argand.io.zeromq.wire import split_header
from argand.kernels.cpu.evm import error_power, evm_db
from argand.waveform import BurstWaveform, Constellation, NrUser, load_waveform
from argand.waveform.wifi.kind import WifiWaveform
from cell_support import blocks_of, cell_of, grant
from header_support import noise
from support import ANY_PORT, DEADLINE_S, background, nr_waveform, wifi_like
from support import argand as command

BURST = load_waveform("burst-2x2")


@pytest.fixture
def place(device, monkeypatch):
    """The `device` option that reaches this device, with no receiver kept from another."""
    monkeypatch.setattr("argand.devices.first_gpu", lambda: torch.device(device))
    monkeypatch.setattr("argand.api._kept_for", lambda _: {})
    return "cpu" if device == "cpu" else "cuda"


def echoes(antennas, streams):
    """[tap, rx, stream]"""
    taps = noise(np.random.default_rng(1), 3, antennas, streams) / 3
    taps[0] += np.eye(antennas, streams) + 0.3
    return taps


def through(taps, sent, noise_level=1e-3):
    sent = np.pad(sent, [(300, 300), (0, 0)])
    clean = sum(np.roll(sent, delay, 0) @ tap.T for delay, tap in enumerate(taps))
    return clean + noise_level * noise(np.random.default_rng(0), *clean.shape)


@pytest.mark.parametrize("delay_samples", [-12, 11, 14])
@pytest.mark.parametrize("echo_db", [-20, -30])
def test_a_weak_echo_anywhere_in_the_prefix_is_measured(delay_samples, echo_db):
    taps = np.zeros((abs(delay_samples) + 1, 2, 2))
    taps[0], taps[-1] = np.eye(2), 10 ** (echo_db / 20) * np.eye(2)
    taps = taps[:: np.sign(delay_samples)]
    air = through(taps, argand.transmit([b"one", b"two"], BURST))
    got = argand.receive(air, BURST, channel=True)
    true = BURST.gain * response(taps, got.frequencies_hz / BURST.sample_rate_hz)
    assert len(got.channel) == 2
    for channel in got.channel:  # the echo ripples the magnitude by at least 3%
        np.testing.assert_allclose(abs(channel).mean(2), abs(true), atol=0.01 * BURST.gain)


def test_a_burst_of_interference_does_not_move_a_frames_timing():
    air = through(np.eye(2)[None], argand.transmit([b"one"] * 20, BURST), 0.01)
    starts = argand.receive(air, BURST, channel=True).frame_samples
    for start in starts:
        air[start + 2000 :][:300] += noise(np.random.default_rng(start), 300, 2)
    moved = argand.receive(air, BURST, channel=True).frame_samples - starts
    assert abs(moved).max() <= 1


def response(taps, cycles_per_sample):
    """[rx, stream, bin]"""
    delays = np.exp(-2j * np.pi * np.outer(np.arange(len(taps)), cycles_per_sample))
    return np.einsum("drs,db->rsb", taps, delays)


def misfit_db(h, true, places=None):
    """Of [rx, stream, bin], but for one phase and delay: a blind receiver cannot know those."""
    product = (h * true.conj()).sum((0, 1))
    places = np.arange(len(product)) if places is None else places
    line = np.polyfit(places, np.unwrap(np.angle(product)), 1, w=abs(product))
    error = h * np.exp(-1j * np.polyval(line, places)) - true
    return 10 * np.log10(np.sum(abs(error) ** 2) / np.sum(abs(true) ** 2))


def payloads_for(waveform, count=3):
    return [np.random.default_rng(n).bytes(min(waveform.payload_bytes, 999)) for n in range(count)]


@pytest.mark.parametrize("waveform", [BURST, nr_waveform(), wifi_like()])
@pytest.mark.parametrize("receiver", ["neural", "ls-lmmse"])
def test_the_channel_is_the_true_one_on_the_samples_scale(waveform, receiver, place):
    taps, sent = 7 * echoes(3, 2), argand.transmit(payloads_for(waveform), waveform)
    options = {"receiver": receiver, "device": place}
    found = argand.receive(through(taps, sent), waveform, channel=True, **options)
    assert found.frame_samples.tolist() == [packet.sample for packet in found.packets]
    assert len(found.channel) == 3
    true = response(taps, found.frequencies_hz / waveform.sample_rate_hz)
    for h in found.channel[:, :, :, waveform.layout.symbols // 2]:
        level = np.linalg.norm(h) / np.linalg.norm(true)
        assert 0.5 * waveform.gain < level < 1.01 * waveform.gain  # a peaky frame is turned down
        assert misfit_db(h, level * true) < -25


@pytest.mark.parametrize("keys", [{"mcs": 3}, {"mcs": 9}, {"mcs": 2, "stbc": 1}])
def test_wifi_gives_each_frames_channel_even_beside_a_noisy_antenna(keys):
    sender = WifiWaveform(**keys)
    taps = echoes(2, sender.streams) * np.array([1, 9])[:, None]
    sent = argand.transmit(payloads_for(sender), sender)
    air = through(taps, sent, 1e-3 * np.array([1, 9]))
    found = argand.receive(air, "wifi", channel=True)
    assert len(found.payloads) == len(found.channel) == 3
    cycles = found.frequencies_hz[0] / 20e6
    shifts = np.exp(2j * np.pi * np.outer([0, 8], cycles))[: sender.streams]  # of 400 ns
    is_used, true = cycles != 0, response(taps, cycles) * shifts
    # Parseval: 56 of the 64 tones share the power that each antenna sends in its data symbols.
    level = np.sqrt(np.mean(abs(sent[800:1600]) ** 2) * 64 / 56)
    assert found.channel[0].shape == (2, sender.streams, 1, 57)
    assert (
        misfit_db(found.channel[0][:, :, 0, is_used], level * true[..., is_used], cycles[is_used])
        < -30
    )


def test_a_cell_gives_each_grants_channel_on_its_own_allocation(tmp_path):
    pair = {"rnti": 5, "rb_start": 2, "rb_count": 8}, {"rb_start": 6, "dmrs_ports": (2,)}
    cell = cell_of(tmp_path, [grant(n, **keys) for n in range(4) for keys in pair])
    taps = echoes(2, 2)
    air = through(taps, argand.transmit(blocks_of(cell), cell))
    found = argand.receive(air, cell, channel=True, llrs=True, symbols=True)
    assert found.payloads == blocks_of(cell)
    rows = zip(found.packets, found.channel, found.frequencies_hz, found.llrs, strict=True)
    for packet, h, frequencies_hz, llrs in rows:
        assert (h.shape, llrs.shape[1:]) == ((2, 1, 14, 96), (1, 4))
        assert frequencies_hz[0] == 30e3 * 12 * (packet.rb_start - 12)
        true = response(taps[..., [packet.user]], frequencies_hz / cell.sample_rate_hz)
        assert misfit_db(h[:, :, 7], cell.gain * true) < -25
        assert packet.evm_db < -30


@pytest.mark.parametrize("bits", [1, 2, 4, 6, 8])
@pytest.mark.parametrize("snr_db", [-5, 5, 15, 25, 45])
def test_evm_is_unbiased_even_where_most_decisions_are_wrong(bits, snr_db):
    rng, constellation = np.random.default_rng(bits), Constellation(bits)
    variance = np.float32(10 ** (-snr_db / 10) * rng.uniform(0.2, 1.8, (8, 1, 3000)))
    errors = np.sqrt(variance) * noise(rng, *variance.shape)
    symbols = np.complex64(rng.choice(constellation.points, variance.shape) + errors)
    power = error_power(symbols, variance, [constellation]).mean()
    assert evm_db(power) == pytest.approx(-snr_db, abs=0.25)


def test_evm_is_measured_and_not_just_foretold():
    symbols = np.full((1, 1, 9), Constellation(4).points[0] + 0.1, np.complex64)
    for foretold, expected_db in ((1e-6, pytest.approx(-20, abs=0.01)), (np.nan, None)):
        variance = np.full(symbols.shape, foretold, np.float32)
        assert evm_db(error_power(symbols, variance, [Constellation(4)])[0, 0]) == expected_db


@pytest.mark.parametrize("snr_db", [9, 30])
def test_a_packets_evm_is_that_of_its_symbols_against_what_was_sent(snr_db, place):
    payloads = payloads_for(BURST, 4)
    air = through(
        np.eye(2)[None], argand.transmit(payloads, BURST), BURST.gain / 10 ** (snr_db / 20)
    )
    found = argand.receive(air, BURST, symbols=True, device=place)
    true_db = 10 * np.log10(np.mean(abs(found.symbols - BURST.encode(payloads)) ** 2))
    assert true_db == pytest.approx(-snr_db, abs=0.7)
    for packets in (found.packets, argand.receive(air, BURST, device=place).packets):
        assert np.mean([p.evm_db for p in packets]) == pytest.approx(true_db, abs=0.4)


def test_each_user_has_its_own_evm():
    waveform = nr_waveform(user=[NrUser(1, [0], 5), NrUser(2, [2], 5)])
    sent = argand.transmit([np.random.default_rng(0).bytes(waveform.payload_bytes)] * 4, waveform)
    packets = argand.receive(through(np.diag([1, 0.1])[None], sent), waveform).packets
    strong_db, weak_db = np.reshape([packet.evm_db for packet in packets], (4, 2)).mean(0)
    assert weak_db - strong_db == pytest.approx(20, abs=1)


@pytest.mark.parametrize(("name", "keys"), [("gr-ofdm", ""), ("wifi", "mcs = 4")])
@pytest.mark.parametrize("size", [20, 450])
def test_frames_with_headers_have_an_evm_that_follows_the_noise(name, keys, size, tmp_path):
    (path := tmp_path / "w.toml").write_text(f'kind = "{name}"\n{keys}')
    sent = argand.transmit([np.random.default_rng(0).bytes(size)] * 8, path)
    packets = argand.receive(through(np.ones((1, 1, 1)), sent, 0.005), path).packets
    assert np.mean([p.evm_db for p in packets]) == pytest.approx(-32.5, abs=1.5)


def test_llrs_are_the_bits_that_were_sent():
    waveform = BurstWaveform(streams=2, modulation="qam64", sample_rate_hz=1e6)
    payloads = payloads_for(waveform)
    air = through(echoes(2, 2), argand.transmit(payloads, waveform))
    llrs = argand.receive(air, waveform, llrs=True).llrs
    np.testing.assert_array_equal(Constellation(6).map(llrs < 0), waveform.encode(payloads))


def recorded_frames(path):
    """With the sigmf package and NumPy alone."""
    (recording := sigmf.fromfile(path)).validate()
    for mark in recording.get_annotations():
        values = recording.read_samples(mark["core:sample_start"], mark["core:sample_count"])
        yield mark, values.reshape(mark["argand:shape"])


@pytest.mark.parametrize("name", ["burst-2x2", "wifi"])
def test_recordings_hold_each_frame_under_an_annotation(name, tmp_path):
    payloads = [bytes(range(size)) for size in (40, 200, 90)]
    sent = argand.transmit(payloads, name)
    np.save(tmp_path / "air.npy", air := through(echoes(3, sent.shape[1]), sent))
    contents = "symbols", "llrs", "channel"
    outputs = [f"--{content}={tmp_path}/{content}.sigmf-meta" for content in contents]
    command("receive", tmp_path / "air.npy", "-w", name, *outputs)
    found = argand.receive(air, name, **dict.fromkeys(contents, True))
    for content in contents:
        marks, frames = zip(*recorded_frames(tmp_path / content), strict=True)
        assert [mark["argand:sample"] for mark in marks] == [p.sample for p in found.packets]
        assert marks[0]["argand:snr_db"] == pytest.approx(found.packets[0].snr_db, abs=0.01)
        for stored, given in zip(frames, getattr(found, content), strict=True):
            stored = stored.transpose(2, 3, 0, 1) if content == "channel" else stored
            np.testing.assert_allclose(stored, given, rtol=1e-3, atol=1e-3)
    about = json.loads((tmp_path / "channel.sigmf-meta").read_text())["global"]
    assert about["core:num_channels"] == (1 if name == "wifi" else 6)
    lowest_hz = marks[0]["argand:first_subcarrier"] * about["argand:subcarrier_spacing_hz"]
    assert lowest_hz == np.ravel(found.frequencies_hz)[0]


def test_urls_get_a_tagged_message_for_each_frame(tmp_path):
    air = through(echoes(3, 2), argand.transmit(payloads_for(BURST), BURST))
    np.save(tmp_path / "air.npy", air)
    found = argand.receive(air, BURST, llrs=True, channel=True)
    words = "-w", "burst-2x2", "--llrs", ANY_PORT, "--channel", ANY_PORT, "--output-socket=push"
    with background("receive", tmp_path / "air.npy", *words) as process, zmq.Context() as context:
        for expected in (found.llrs, found.channel.transpose(0, 3, 4, 1, 2)):
            with context.socket(zmq.PULL) as socket:
                socket.rcvtimeo = 1000 * DEADLINE_S
                socket.connect(process.stderr.readline().split()[-1])
                for frame, packet in zip(expected, found.packets, strict=True):
                    message = split_header(socket.recv())
                    tags = {tag.key: tag.value for tag in message.tags}
                    values = np.frombuffer(message.payload, frame.dtype).reshape(tags["shape"])
                    np.testing.assert_allclose(values, frame, rtol=1e-3, atol=1e-3)
                    assert tags["sample"] == packet.sample
                    assert tags["packet_len"] == (47 * 105 if frame.ndim == 4 else frame.size)


def test_separate_stages_pass_their_channel_on(tmp_path):
    graph = Graph(BURST).add("payloads", frames=2).add("transmitter").add("channel", antennas=3)
    graph.add("synchroniser").add("estimator").add("detector")
    graph.add("sigmf", content="channel", path=tmp_path / "h").run()
    assert [frame.shape for _, frame in recorded_frames(tmp_path / "h")] == [(47, 105, 3, 2)] * 2


@pytest.mark.parametrize(
    ("source", "content", "cause"),
    [
        ("frames-in", "channel", "come without their frames"),
        ("frames-in", "chanel", "one of symbols, llrs, channel"),
        ("samples-in", "llrs", "its input is samples"),
    ],
)
def test_a_content_that_cannot_be_had_is_refused(source, content, cause, tmp_path):
    graph = Graph(BURST).add(source, url=ANY_PORT, bind=True)
    with pytest.raises(ArgandError, match=cause):
        graph.add("sigmf", content=content, path=tmp_path / "out").build()
    assert not any(tmp_path.iterdir())
