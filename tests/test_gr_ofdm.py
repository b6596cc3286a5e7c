"""The `gr-ofdm` kind, against GNU Radio's own transmitter and receiver."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import zmq

from argand.errors import ArgandError
from argand.graphs import Graph
from argand.waveform import load_waveform
from header_support import Listener, Propagation, delivered, on_air
from support import (
    DEADLINE_S,
    SYSTEM_PYTHON,
    add,
    argand,
    background,
    needs_gnuradio,
    packets_of,
    read_packets,
)

PEER = [SYSTEM_PYTHON, Path(__file__).with_name("ofdm_peer.py")]
WIDE = [*range(-50, -30), *range(-29, 0), *range(1, 30), *range(31, 51)]
KEYS = {
    "defaults": {},
    "qpsk": {"bps_payload": 2},
    "8psk, scrambled": {"bps_payload": 3, "bps_header": 2, "scramble_bits": True},
    "scrambled": {"scramble_bits": True},
    "wide": {
        "fft_len": 128,
        "cp_len": 24,
        "occupied_carriers": [WIDE[49:] + WIDE[:49]],
        "pilot_carriers": [[98, 30]],
        "pilot_symbols": [[1, -1], [1, 1], [-1, 1]],
        "bps_payload": 2,
    },
    "own sync words": {
        "sync_word1": [
            [(k % 7 % 2 * 2 - 1) * (k % 2 == 0 and 5 < k < 59 and k != 32)] * 2 for k in range(64)
        ],
        "sync_word2": [(k * k // 5 % 2 * 2 - 1) * (5 < k < 59 and k != 32) for k in range(64)],
    },
}
each_set_of_keys = pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)


def waveform_with(folder, **keys):
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    (path := folder / "link.toml").write_text('kind = "gr-ofdm"\n' + "".join(lines))
    return load_waveform(path)


def random_payloads(folder, count, most_bytes):
    rng = np.random.default_rng(0)
    payloads = [rng.bytes(size) for size in rng.integers(1, most_bytes + 1, count)]
    (path := folder / "payloads.json").write_text(json.dumps([each.hex() for each in payloads]))
    return payloads, path


def peer(*words):
    return subprocess.run(
        [*PEER, *words], capture_output=True, timeout=DEADLINE_S, check=True
    ).stdout


@needs_gnuradio
@each_set_of_keys
def test_our_frames_are_gnu_radios_and_we_decode_those(keys, tmp_path):
    payloads, path = random_payloads(tmp_path, 20, 200)
    peer("transmit", path, json.dumps(keys), tmp_path / "air")
    theirs, waveform = np.fromfile(tmp_path / "air", np.complex64), waveform_with(tmp_path, **keys)
    ours = waveform.transmit(payloads)
    for frame, their in zip(ours, np.split(theirs, np.cumsum([*map(len, ours[:-1])])), strict=True):
        np.testing.assert_allclose(
            frame[:, 0] * abs(their).max() / abs(frame).max(), their, atol=2e-3
        )
    rng = np.random.default_rng(1)
    air = on_air([Propagation(cfo=2.7 / waveform.layout.fft_size)(theirs[:, None], rng)], rng)
    packets = Listener(waveform)(air)
    assert delivered(packets, check_bytes=0) == payloads
    assert [packet.frame for packet in packets] == [*range(20)]


@needs_gnuradio
@pytest.mark.parametrize("keys", [KEYS["defaults"], KEYS["qpsk"] | KEYS["scrambled"]], ids=str)
def test_gnu_radio_decodes_what_we_transmit(keys, tmp_path):
    waveform_with(tmp_path, **keys)
    (sent := tmp_path / "sent").write_bytes(np.random.default_rng(0).bytes(3210))
    words = "-w", tmp_path / "link.toml", "--packet-bytes", 100, "--gap-samples", 2000
    argand("transmit", sent, *words, "-o", tmp_path / "air.sigmf-meta")
    samples = np.fromfile(tmp_path / "air.sigmf-data", np.complex64)[:, None]
    on_air([samples], np.random.default_rng(1), snr_db=50, gap_samples=9000).tofile(
        tmp_path / "air"
    )
    found = json.loads(peer("receive", tmp_path / "air", json.dumps(keys)).splitlines()[-1])
    assert "".join(found["payloads"]) == sent.read_bytes().hex()


@needs_gnuradio
def test_a_thousand_packets_come_through_its_channel_model_and_a_stock_sink(tmp_path):
    payloads, path = random_payloads(tmp_path, 1000, 250)  # more overflows its buffers
    # The channel model's filters keep the last few samples, so one more packet pushes those out.
    path.write_text(json.dumps([each.hex() for each in (*payloads, bytes(200))]))
    samples = sum(map(len, load_waveform("gr-ofdm").transmit(payloads)))
    log, pipes = tmp_path / "packets.jsonl", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*PEER, "send", path, "{}"], text=True, **pipes) as sender:
        try:
            source = sender.stdout.readline().strip(), "--socket", "pull", "--samples", samples + 99
            argand("receive", *source, "-w", "gr-ofdm", "--packets", log)
        finally:
            sender.kill()
    assert [(p["payload"], p["crc_ok"]) for p in read_packets(log)] == [
        (each.hex(), True) for each in payloads
    ]


def test_the_last_packet_comes_when_its_sender_pauses(tmp_path):
    """GNU Radio sends nothing between packets, not even silence."""

    frames = load_waveform("gr-ofdm").transmit([b"one", b"two"])
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.sndtimeo, socket.linger = 1000 * DEADLINE_S, 0
        url = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        with background("receive", url, "--socket=pull", "-w", "gr-ofdm", "--packets=-") as ours:
            for frame, text in zip(frames, (b"one", b"two"), strict=True):
                socket.send(frame.astype(np.complex64).tobytes())
                assert json.loads(ours.stdout.readline())["payload"] == text.hex()


@pytest.mark.parametrize("payload", [bytes(4091), b"\xff" * 700, b"\x55" * 700, b"x"], ids=len)
def test_unscrambled_patterns_and_the_extreme_lengths_decode(payload, tmp_path):
    waveform, rng = waveform_with(tmp_path, packet_bytes=4091), np.random.default_rng(0)
    sent = np.concatenate(waveform.transmit([payload] * 6))
    air = on_air([Propagation(antennas=1, spread_samples=0, cfo=0.003)(sent, rng)], rng)
    listener = Listener(waveform)
    assert delivered(listener(air), check_bytes=0) == [payload] * 6
    assert not listener.counts


@pytest.mark.parametrize(
    "keys", [{"pilot_carriers": []}, {"fft_len": 2048, "cp_len": 128}], ids=str
)
def test_frames_with_no_pilots_or_a_narrow_band_come_through_the_simulator(keys, tmp_path):
    graph = Graph(waveform_with(tmp_path, **keys)).add("payloads", frames=12).add("transmitter")
    graph.add("channel", model="awgn", snr_db=20, cfo_hz=300)
    packets = packets_of(add(graph, "synchroniser", "equaliser", "decoder"))
    assert [packet.crc_ok for packet in packets] == [True] * 12 and not graph.counts


@pytest.mark.parametrize("rate", ["250e3", "20e6"])
def test_it_takes_the_sources_rate_and_names_a_packet_that_is_missing(rate, tmp_path):
    frames = load_waveform("gr-ofdm").transmit([bytes([n]) * 50 for n in range(5)])
    rng = np.random.default_rng(0)
    air = Propagation(antennas=1, spread_samples=0, cfo=0.01)(
        np.vstack(frames[:2] + frames[3:]), rng
    )
    on_air([air], rng).tofile(tmp_path / "air.cf32")
    outputs = "--packets", tmp_path / "log.jsonl", "--payloads", tmp_path / "out"
    source = tmp_path / "air.cf32", "--antennas", 1, "--sample-rate-hz", rate
    result = argand("receive", *source, "-w", "gr-ofdm", *outputs, check=False)
    assert result.returncode == 1 and "1 missing; at byte 100, frame 2" in result.stderr
    assert (tmp_path / "out").read_bytes() == b"".join(bytes([n]) * 50 for n in (0, 1, 3, 4))
    offsets = [packet["cfo_hz"] / float(rate) for packet in read_packets(tmp_path / "log.jsonl")]
    assert offsets == pytest.approx([0.01] * 4, abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"fft_len": 48}, "fft_len"),
        ({"bps_payload": 4}, "bps_payload"),
        ({"occupied_carriers": [[1, 2, 3]]}, "header's room"),
        ({"occupied_carriers": [[*range(-20, 20)], [1]]}, "change from symbol to symbol"),
        ({"pilot_carriers": [[3]], "pilot_symbols": [[1]]}, "none of them may have a pilot"),
        ({"pilot_symbols": [[1, 1]]}, "pilot_symbols"),
        ({"pilot_carriers": [[70]]}, "pilot_carriers"),
        ({"sync_word1": [1] * 64}, "every second bin"),
        ({"sync_word2": []}, "sync_word2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_keys_are_named(keys, cause, tmp_path):
    with pytest.raises(ArgandError, match=cause):
        waveform_with(tmp_path, **keys)
