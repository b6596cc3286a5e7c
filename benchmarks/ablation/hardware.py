"""What the model of the radios is worth: its two networks beside classical ones, and its memory.

Each frame's SNR is one of an even ramp, so the mean SNR that a frame needs follows from the share
that fail. All receivers in a row get the same frames. Neither model was made for these amplifiers
or trained on these channels. The table of beams needs Sionna.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from argand.models.weights import load_weights
from argand.nn import power
from argand.phy.estimation.beams import SampleCovariance
from argand.phy.hardware.amplifier import AmplifierPolynomial
from argand.phy.hardware.radios import Radios
from argand.phy.turbo import Receiver
from argand.receivers import ROUNDS, make_backend
from argand.stream import Samples
from argand.stream.receiving import Equaliser, synchroniser_for
from argand.stream.transmitting import Transmitter
from argand.waveform import NrUser, NrWaveform
from argand_sim.channels import ChannelModel
from argand_sim.datasets.common import generator
from argand_sim.datasets.recipes import Recipe
from argand_sim.payloads import batches, random_payloads
from argand_sim.radio.amplifiers import TransmitterFaults
from argand_sim.radio.transmitter import Amplifiers
from argand_sim.stream import Channel

CARRIER = {"carrier_frequency_hz": 2.6e9, "subcarrier_spacing_hz": 30e3, "resource_blocks": 16}
LINK = NrWaveform(**CARRIER, cell_id=9, user=[NrUser(3, [0, 1], 24)])
SNRS_DB = 12, 36


@dataclass(frozen=True, kw_only=True)
class Foreign(TransmitterFaults):
    """An amplifier of a kind that the simulator lacks. It saturates at `backoff_db`."""

    kind: str

    def apply(self, u):
        saturation = 10 ** (self.backoff_db / 20)
        u = u / saturation
        if self.kind == "filters either side":  # Wiener and Hammerstein's model
            u = u + 0.25j * (u.roll(2, -1) - u)
        r = power(u).sqrt() + 1e-9
        if self.kind == "hard limiter":
            out = u / r.clamp(min=1)
        elif self.kind == "class B":  # with crossover distortion at low levels
            out = u * r.tanh() / r * (1 - 0.6 * (-r / 0.15).exp())
        elif self.kind == "Doherty":  # the gain dips where the second stage turns on
            dip = (-(((r - 0.5) / 0.15) ** 2)).exp()
            out = u * (1 + r**6) ** (-1 / 6) * (1 - 0.15 * dip) * (0.5j * r.tanh() ** 2).exp()
        else:
            out = u * r.tanh() / r
            out = out - 0.2j * (out.roll(2, -1) - out)
        return saturation * out


AMPLIFIERS = {
    "linear": TransmitterFaults(amplifier="linear"),
    "hard limiter, 1.5 dB of back-off": Foreign(kind="hard limiter", backoff_db=1.5),
    "class B with crossover, 4 dB": Foreign(kind="class B", backoff_db=4),
    "Doherty, 3 dB": Foreign(kind="Doherty", backoff_db=3),
    "filters either side, 4 dB": Foreign(kind="filters either side", backoff_db=4),
}
SITES = {
    "UMi, 8 antennas, 16-QAM": ('model = "umi"', 8, 12, (-7, 3)),
    "UMa, 8 antennas, 64-QAM": ('model = "uma"', 8, 22, (0, 20)),
    "CDL-C at 1 us, 4 antennas, 64-QAM": (
        'model = "cdl-c"\ndelay_spread_ns = 1000',
        4,
        22,
        (6, 30),
    ),
}


def receiver_with(waveform, imaginary_parts=True, **models):
    """The default receiver, with these in place of its networks."""
    networks = load_weights()
    for weight in (*networks.amplifier.parameters(), *networks.beams.parameters()):
        if weight.is_complex() and not imaginary_parts:
            weight.imag.zero_()
    for name, model in models.items():
        setattr(networks, name, model)
    return Receiver(waveform, make_backend(networks), ROUNDS, packets_only=True)


def without_model():
    return mock.patch.multiple(
        Radios,
        examine=lambda self, frames: np.zeros(len(frames), bool),
        learn=lambda self: {},
    )


def needed_db(passed, snrs_db):
    return max(snrs_db) - np.ptp(snrs_db) * np.mean(passed)


def synchronised(transmitter, count, doppler_hz, is_redrawn):
    """Batches of `Frames` of LINK, from raw samples."""
    period = LINK.period_samples
    model = ChannelModel(name="tdl-b", delay_spread_s=200e-9, doppler_hz=doppler_hz)
    redraw = {"redraw_samples": period} if is_redrawn else {}
    items = Transmitter(LINK).run(batches(random_payloads(LINK.payload_bytes, 31), count))
    items = Amplifiers(2, transmitter, period).run(items)
    items = Channel(LINK, model, antennas=2, snr_db=np.inf, seed=31, **redraw).run(items)
    x = np.concatenate([run.values for run in items])
    rng = np.random.default_rng(31)
    level = LINK.gain * 10 ** (-rng.permutation(np.linspace(*SNRS_DB, count)) / 20) / 2**0.5
    noise = rng.standard_normal((len(x), 4), np.float32).view(np.complex64)
    x += noise * np.resize(level.repeat(period), len(x))[:, None]
    return list(synchroniser_for(LINK).run([Samples(x)]))


def received(receiver, streams):
    """Whether each frame passed, its iterations, and CPU milliseconds per frame.

    Each of the `streams` is a list of batches, and starts with an empty memory.
    """
    receiver.warm_up(2)
    start = time.process_time()
    symbols = [batch for stream in streams for batch in Equaliser(receiver).run(stream)]
    seconds = time.process_time() - start
    passed = np.concatenate([batch.decoded[0].crc_ok.all(1) for batch in symbols])
    return passed, np.concatenate([batch.rounds for batch in symbols]), 1e3 * seconds / len(passed)


def variants(waveform, **classical):
    """The columns: a receiver, and the context in which it runs."""
    yield receiver_with(waveform), without_model()
    yield receiver_with(waveform, **classical), nullcontext()
    yield receiver_with(waveform), nullcontext()
    yield receiver_with(waveform, imaginary_parts=False), nullcontext()


def amplifiers(count):
    print("| amplifier | no model | polynomial | network | its imaginary parts zeroed |")
    for name, transmitter in AMPLIFIERS.items():
        frames, cells = synchronised(transmitter, count, 50, is_redrawn=True), []
        for receiver, context in variants(LINK, amplifier=AmplifierPolynomial()):
            with context:
                passed, _, ms = received(receiver, [frames])
            cells.append(f"{needed_db(passed, SNRS_DB):.2f} ({ms:.1f})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def site(channel, antennas, mcs, snrs_db):
    """A recipe of two users."""
    carrier = "\n".join(f"{key} = {value}" for key, value in CARRIER.items())
    users = "".join(f"\n[[user]]\nrnti = {3 + n}\ndmrs_ports = [{n}]\nmcs = {mcs}" for n in (0, 2))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "link.toml").write_text(f'kind = "nr-pusch"\ncell_id = 9\n{carrier}{users}')
        Path(folder, "site.toml").write_text(
            f'waveform = "link.toml"\nantennas = {antennas}\nsnr_db = {[*snrs_db]}\n'
            f"normalise = true\n[[channel]]\n{channel}\ndoppler_hz = [0, 100]"
        )
        return Recipe(Path(folder, "site.toml"))


def beams(count):
    print("| channel | no model | sample covariance | network | its imaginary parts zeroed |")
    for name, (channel, antennas, mcs, snrs_db) in SITES.items():
        recipe, rng, cells = site(channel, antennas, mcs, snrs_db), generator(31), []
        grids = [recipe.draw(10, rng).received(rng).y for _ in range(count // 10)]
        for receiver, context in variants(recipe.waveform, beams=SampleCovariance()):
            receiver.warm_up(antennas)
            start = time.process_time()
            with context:
                passed = np.concatenate([receiver(y).passed for y in grids])
            ms = 1e3 * (time.process_time() - start) / len(passed)
            cells.append(f"{needed_db(passed, snrs_db):.2f} ({ms:.1f})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def memory(count):
    print("| back-off | afresh: dB | iterations | ms | remembering: dB | iterations | ms |")
    for backoff_db in (4, 2, 0):
        transmitter = TransmitterFaults(backoff_db=backoff_db, am_pm_deg=15, image_db=-28)
        frames, receiver = synchronised(transmitter, count, 10, False), receiver_with(LINK)
        alone = [[each.take(slice(n, n + 1))] for each in frames for n in range(len(each.sample))]
        results = [received(receiver, streams) for streams in (alone, [frames])]
        both = results[0][0] & results[1][0]
        assert (both == results[0][0]).all(), "memory has lost a frame"
        cells = (
            f"{needed_db(passed, SNRS_DB):.2f} | {rounds[both].mean():.2f} | {ms:.1f}"
            for passed, rounds, ms in results
        )
        print(f"| {backoff_db} dB | {' | '.join(cells)} |", flush=True)


def main():
    tables = {table.__name__: table for table in (amplifiers, beams, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--frames", type=int, default=400)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with torch.no_grad():
        tables[args.table](args.frames)


if __name__ == "__main__":
    main()
