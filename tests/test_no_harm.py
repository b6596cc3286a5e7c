"""A clean signal gives every packet exactly once, and nothing else, whatever its format."""

import numpy as np
import pytest

import argand
from argand.receivers import load_receiver
from argand.stream import Samples
from argand.stream.frontend.cleaner import Cleaner
from argand.waveform import BurstWaveform, GridWaveform, NrWaveform
from argand.waveform.wifi.kind import WifiWaveform
from argand_sim.training.layouts import random_layout
from header_support import noise
from support import cut, joined, random_nr_settings, receive


def random_waveform(seed):
    rng = np.random.default_rng(seed)
    modulation = rng.choice(["bpsk", "qpsk", "qam16", "qam64", "qam256"])
    rate_hz = float(rng.choice([1e6, 5e6, 20e6]))
    if seed % 3 == 0:
        return NrWaveform(**random_nr_settings(1000 + seed))
    if seed % 3 == 1:
        return GridWaveform(
            layout=random_layout(rng), modulation=modulation, sample_rate_hz=rate_hz
        )
    size = int(rng.choice([64, 128, 256]))
    return BurstWaveform(
        streams=int(rng.choice([1, 1, 2, 3, 4, 8])),
        modulation=modulation,
        sample_rate_hz=rate_hz,
        code_rate=float(rng.choice([0.3, 0.5, 0.9, 1])),
        fft_size=size,
        prefix_samples=size // int(rng.choice([4, 8])),
        data_symbols=int(rng.integers(26, 50)),
        pilot_interval=int(rng.integers(4, 60)),
    )


def clean_air(waveform, seed, snr_db=45):
    """Samples of one transmission, and the payloads of its frames. Some are mostly padding."""
    rng = np.random.default_rng([seed, 1])
    streams, frames = waveform.layout.streams, int(rng.integers(8, 24))
    size = waveform.payload_bytes if rng.random() < 0.7 else min(3, waveform.payload_bytes)
    payloads = [rng.bytes(size) for _ in range(frames)]
    gap = 0 if waveform.schedule else int(rng.choice([0, 256, 5000]))
    sent = waveform.transmit(payloads, int(rng.integers(1000)))
    x = np.concatenate([np.pad(frame, [(0, gap), (0, 0)]) for frame in sent])
    x = np.pad(x, [(int(rng.choice([0, 777, 60_000])), int(rng.choice([0, 9000]))), (0, 0)])

    def gaussian(*shape):
        return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0] / 2**0.5

    antennas = int(rng.choice([streams, rng.integers(streams, 17)]))
    mixing = np.linalg.qr(gaussian(antennas, streams)).Q * antennas**0.5
    if rng.random() < 0.3:  # by cable
        mixing = np.eye(streams)[np.arange(antennas) % streams] * streams**0.5
    cycles = rng.uniform(-4, 4) / waveform.layout.fft_size * np.arange(len(x))
    y = x @ mixing.T * np.exp(2j * np.pi * cycles)[:, None]
    y += gaussian(*y.shape) * waveform.gain * 10 ** (-snr_db / 20)
    return y.astype(np.complex64), payloads


@pytest.mark.parametrize("seed", range(36))
def test_a_clean_signal_gives_every_packet_once(seed, caplog):
    waveform = random_waveform(seed)
    y, payloads = clean_air(waveform, seed)
    receiver = load_receiver("neural", waveform, packets_only=True)
    packets = receive(waveform, cut([Samples(y)], 200_000, seed), receiver)
    users = len(waveform.format.coded_users) or 1
    assert [p.crc_ok is False for p in packets] == [False] * (users * len(payloads))
    frames = [packets[n : n + users] for n in range(0, len(packets), users)]
    size = 0 if type(waveform) is BurstWaveform else waveform.payload_bytes
    assert [b"".join(p.payload for p in frame) for frame in frames] == [
        payload.ljust(size, b"\0") for payload in payloads
    ]
    assert not caplog.text


@pytest.mark.parametrize("seed", [0, 2, 3, 5, 6, 8])
def test_the_cleaner_leaves_every_sample_of_it_alone(seed):
    y, _ = clean_air(waveform := random_waveform(seed), seed)
    assert (joined(Cleaner(waveform).run([Samples(y)])) == y).all()


@pytest.mark.parametrize(
    ("size", "tone_level", "spur_level"), [(10, 0, 0), (10, 0.1, 0), (500, 0, 0.04), (500, 0, 0.1)]
)
def test_short_frames_at_a_steady_pace_are_not_taken_for_tones(size, tone_level, spur_level):
    """Their preambles make lines. An interferer is still cancelled, and so is a sender's spur."""
    rng, waveform = np.random.default_rng(0), WifiWaveform(mcs=7)
    payloads = [rng.bytes(size) for _ in range(40)]
    sent = argand.transmit(payloads, waveform)
    tone = (tone_level + spur_level * (sent != 0)) * np.exp(0.7j * np.arange(len(sent)))[:, None]
    found = argand.receive(sent + tone + 0.005 * noise(rng, *sent.shape), waveform)
    assert [payload[:-4] for payload in found.payloads] == payloads
