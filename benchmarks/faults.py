"""What each radio fault costs the default receiver, from raw samples. Prints the manual's table.

Every frame has its own channel, and its SNR is one of a ramp. Each fault meets the same frames,
channels and noise, and is scored by how far it moves the mean SNR that a frame needs.
On an even ramp, that follows from the share of frames that fail. A frame without a CRC fails if it
has over 1% of bit errors.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import numpy as np
import torch

from argand.receivers import load_receiver
from argand.stream import Samples
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.stream.transmitting import Transmitter
from argand.waveform import BurstWaveform, GridWaveform, NrUser, NrWaveform
from argand_sim.channels import ChannelModel
from argand_sim.payloads import batches, random_payloads
from argand_sim.radio.stream import Faults, Radio
from argand_sim.stream import Channel

SNRS_DB = {"burst": (6, 20), "nr-pusch": (6, 20), "grid": (7, 21)}


def snr_range_db(kind, antennas):
    """The ends of the SNR ramp. Two antennas have no spare diversity, so need a higher one."""
    return np.add(SNRS_DB[kind], (7, 16) if antennas == 2 else 0)


def rows(waveform, antennas):
    """Each row of the table: its name, and the settings of its `Faults`."""
    spacing_hz = waveform.spacing_hz
    period = waveform.period_samples
    tone = {"tone_hz": 17.3 * spacing_hz}
    return {
        "none": {},
        "clock: 50 ppm, with 125 kHz": {"clock_ppm": 50},
        "clock: -50 ppm": {"clock_ppm": -50},
        "scale: 1e-5": {"scale": 1e-5},
        "scale: 3e4": {"scale": 3e4},
        "gain steps: 20 dB, every 50 frames": {"step_db": 20, "every_samples": 50 * period + 99},
        "antenna gains: 0, -10, +6 and -20 dB": {"gain_db": (0, -10, 6, -20)},
        "antenna phases, and swapped cables": {
            "phase_deg": (0, 170, 40, -95),
            "cables": tuple(n for n in (2, 3, 1, 0) if n < antennas),
        },
        "antenna skew: 0, 3, 1 and 2 samples": {"skew_samples": (0, 3, 1, 2)},
        "one antenna's noise as strong as its signal": {"noise_db": (0, *[-math.inf] * 3)},
        "one antenna dead": {"gain_db": (0, -math.inf, 0, 0)},
        "DC: -15 dB": {"dc_db": -15},
        "DC: +10 dB": {"dc_db": 10},
        "I/Q imbalance: 1 dB and 5 degrees": {"iq_gain_db": 1, "iq_phase_deg": 5},
        "phase noise: 10 Hz linewidth": {"linewidth_hz": 10},
        "clipping: at 6 dB over the signal": {"clip_db": 6},
        "8 bits, with 18 dB of headroom": {"clip_db": 18, "bits": 8},
        "tone: +10 dB": {"tone_db": 10, **tone},
        "narrowband: -10 dB, one subcarrier wide": {
            "tone_db": -10,
            "tone_width_hz": spacing_hz,
            **tone,
        },
        "narrowband: +10 dB, a tenth of that": {
            "tone_db": 10,
            "tone_width_hz": spacing_hz / 10,
            **tone,
        },
        "directional, wideband: 0 dB": {"interferer_db": 0},
        "recorded at 1.6 times the rate, off centre": {
            "sample_rate_hz": 1.6 * waveform.sample_rate_hz,
            "offset_hz": 0.25 * waveform.sample_rate_hz,
        },
    }


@cache
def link(kind):
    """The two-stream waveform of this kind: 64-QAM at rate 0.75, or uncoded 16-QAM."""
    burst = BurstWaveform(streams=2, modulation="qam64", code_rate=0.75, sample_rate_hz=10e6)
    if kind == "grid":
        return GridWaveform(layout=burst.layout, modulation="qam16", sample_rate_hz=10e6)
    if kind == "burst":
        return burst
    return NrWaveform(
        carrier_frequency_hz=2.5e9,
        subcarrier_spacing_hz=30e3,
        resource_blocks=51,
        cell_id=5,
        user=[NrUser(9, [0, 2], 24)],
    )


@cache
def air(kind, frames, antennas):
    """Received samples [time, antenna] before any fault, with an SNR from the ramp per frame.

    The noise sets the SNR, because the faults' levels are relative to a fixed signal power.
    """
    waveform = link(kind)
    transmitter = Transmitter(link(kind))
    period = transmitter.period_samples
    model = ChannelModel(name="tdl-b", doppler_hz=50)
    channel = Channel(
        waveform, model, antennas=antennas, snr_db=math.inf, redraw_samples=period, seed=21
    )
    sent = transmitter.run(batches(random_payloads(waveform.payload_bytes, 21), frames))
    x = np.concatenate([run.values for run in channel.run(sent)])
    rng = np.random.default_rng(21)
    snr_db = rng.permutation(np.linspace(*snr_range_db(kind, antennas), frames))
    level = waveform.gain * 10 ** (-snr_db / 20) / 2**0.5
    noise = rng.standard_normal((len(x), 2 * antennas), np.float32).view(np.complex64)
    return x + noise * np.resize(level.repeat(period), len(x))[:, None].astype(np.float32)


def threshold_db(kind, name, frames, antennas, receiver):
    """The mean SNR that a frame needs under the named fault; infinite if all frames fail."""
    torch.set_num_threads(1)
    waveform = link(kind)
    x = air(kind, frames, antennas)
    faults = Faults(**rows(waveform, antennas)[name])
    period = Transmitter(waveform).period_samples
    items = (Samples(x[n : n + 2**16], n, waveform.sample_rate_hz) for n in range(0, len(x), 2**16))
    for block in (
        Radio(waveform, antennas, faults),
        synchroniser_for(waveform, offset_hz=faults.offset_hz),
        Equaliser(load_receiver(receiver, waveform, packets_only=True)),
        Deframer(waveform),
    ):
        items = block.run(items)
    stretch = (faults.sample_rate_hz or waveform.sample_rate_hz) / waveform.sample_rate_hz
    good = np.zeros(frames, bool)
    sent = random_payloads(waveform.payload_bytes, 21)
    for packet in (packet for batch in items for packet in batch if packet.crc_ok is not False):
        n = round(packet.sample / (stretch * period))
        wrong = (int.from_bytes(packet.payload) ^ int.from_bytes(sent(n))).bit_count()
        assert not (wrong and packet.crc_ok)
        good[n] = wrong <= 0.08 * waveform.payload_bytes
    lowest_db, highest_db = snr_range_db(kind, antennas)
    return highest_db - (highest_db - lowest_db) * good.mean() if good.any() else math.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--antennas", type=int, choices=[2, 4], default=4)
    parser.add_argument("--only", default="", help="words that a row's name may start with")
    parser.add_argument("--receiver", default="neural")
    args = parser.parse_args()
    wanted = ("none", *(args.only.split() or [""]))
    names = [name for name in rows(link("burst"), args.antennas) if name.startswith(wanted)]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        jobs = {
            (name, kind): pool.submit(
                threshold_db, kind, name, args.frames, args.antennas, args.receiver
            )
            for kind in SNRS_DB
            for name in names
        }
    print(f"| fault | {' | '.join(f'`{kind}`' for kind in SNRS_DB)} |\n|---|---|---|---|")
    for name in names:
        faulty, clean = ([jobs[row, kind].result() for kind in SNRS_DB] for row in (name, "none"))
        cells = [
            f"needs {b:.1f} dB" if name == "none" else f"{a - b:+z.2f}".replace("+inf", "fails")
            for a, b in zip(faulty, clean, strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
