"""Air for frames with headers, made without the simulator, and a receiver for it."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import signal

from argand.receivers import load_receiver
from argand.stream import Samples
from argand.stream.headers.receiving import HeaderEqualiser, HeaderSynchroniser
from argand.waveform import load_waveform
from argand.waveform.wifi.kind import WifiWaveform

WIFI = load_waveform("wifi")
RATE_HZ = 20e6


@dataclass
class Propagation:
    """A Rayleigh channel with an exponential profile, and the two ends' oscillators."""

    antennas: int = 2
    spread_samples: float = 1.0
    cfo: float = 0.0  # in cycles per sample
    drift_ppm: float = 0.0
    doppler: float = 0.0  # the largest shift, in cycles per sample
    walk_radians: float = 0.0  # of the phase in 80 samples

    def __call__(self, frame, rng):
        """[time, stream] -> [time, antenna], at unit mean power. It gains a tail of echoes."""
        frame = np.pad(frame / np.linalg.norm(frame) * len(frame) ** 0.5, [(0, 64), (0, 0)])
        time = np.arange(len(frame))
        delays = np.arange(1 + int(6 * self.spread_samples))
        share = np.exp(-delays / max(self.spread_samples, 1e-9))
        received = np.zeros((len(frame), self.antennas), complex)
        for delay, amplitude in zip(delays, np.sqrt(share / share.sum()), strict=True):
            gains = amplitude * noise(rng, frame.shape[1], self.antennas)
            shifts = self.doppler * np.cos(rng.uniform(0, np.pi, self.antennas))
            echo = np.roll(frame, delay, 0) @ gains
            received += echo * np.exp(2j * np.pi * np.outer(time, shifts)) if self.doppler else echo
        if self.drift_ppm:
            fine = signal.resample(received, 32 * len(frame))
            at, grid = 32 * time * (1 + 1e-6 * self.drift_ppm), np.arange(len(fine))
            received = np.stack([np.interp(at, grid, each) for each in fine.T], 1)
        walk = self.walk_radians * 80**-0.5 * rng.standard_normal(len(time)).cumsum()
        return received * np.exp(1j * (2 * np.pi * self.cfo * time + walk))[:, None]


def noise(rng, *shape):
    """Complex and of unit power."""
    return rng.standard_normal((*shape, 2)).view(complex)[..., 0] / 2**0.5


def on_air(frames, rng, snr_db=35, gap_samples=300):
    """Received frames one after another, in noise that is so far below unit power."""
    gap = np.zeros((gap_samples, frames[0].shape[1]))
    clean = np.concatenate([gap, *(part for frame in frames for part in (frame, gap))])
    return (clean + 10 ** (-snr_db / 20) * noise(rng, *clean.shape)).astype(np.complex64)


def wifi_frame(payload, number=0, **keys):
    """[time, antenna]"""
    keys = {"mpdu_bytes": len(payload)} | keys
    return WifiWaveform(**keys).transmit([payload], number)[0]


@cache
def receiver_named(name="neural", packets_only=True, rounds=None):
    return load_receiver(name, WIFI, packets_only=packets_only, rounds=rounds)


class Listener:
    """The receiving blocks, in the caller's thread."""

    def __init__(self, waveform=WIFI, receiver=None):
        self.synchroniser = HeaderSynchroniser(waveform, receiver_named().backend)
        self.equaliser = HeaderEqualiser(receiver or receiver_named())
        self.counts = self.synchroniser.finder.counts

    def packets(self, found):
        return [packet for item in self.equaliser.run(found) for packet in item.packets]

    def __call__(self, air, piece_samples=2**40):
        firsts = range(0, len(air), piece_samples)
        runs = (Samples(air[first : first + piece_samples], first) for first in firsts)
        return self.packets(self.synchroniser.run(runs))


def delivered(packets, check_bytes=4):
    return [packet.payload[: -check_bytes or None] for packet in packets if packet.crc_ok]
