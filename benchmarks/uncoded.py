"""The SNR that uncoded frames need for a symbol error rate, from raw samples on TDL channels.

The networks were trained on other channels. All receivers get the same frames.
"""

import argparse
from typing import NamedTuple

import numpy as np
import torch

from argand.receivers import load_receiver
from argand.stream.receiving import Equaliser, synchroniser_for
from argand.stream.transmitting import Transmitter
from argand.waveform import GridWaveform, load_waveform
from argand_sim.channels import ChannelModel
from argand_sim.payloads import batches, random_payloads
from argand_sim.scoring import ErrorCounter
from argand_sim.stream import Channel


class Case(NamedTuple):
    """A preset's layout, the channel to send it through, and the SNRs to try."""

    preset: str
    antennas: int
    profile: str
    delay_spread_ns: float
    doppler_hz: float
    snrs_db: range


CASES = [
    Case("burst-1x1", 1, "tdl-b", 300, 30, range(12, 34, 3)),
    Case("burst-2x2", 2, "tdl-a", 100, 100, range(12, 34, 3)),
    Case("burst-2x2", 4, "tdl-d", 30, 200, range(12, 34, 3)),
    Case("burst-4x4", 4, "tdl-c", 100, 50, range(9, 34, 4)),
]


def error_rates(waveform, contenders, model, antennas, snr_db, frames):
    """Each receiver's symbol error rate at one SNR, on the same synchronised frames."""
    transmitter = Transmitter(waveform)
    payload = random_payloads(waveform.payload_bytes, seed=1)
    period = transmitter.period_samples
    channel = Channel(
        waveform, model, antennas=antennas, snr_db=snr_db, cfo_hz=2.3 * waveform.spacing_hz,
        delay_samples=100.4, redraw_samples=period, seed=1,
    )  # fmt: skip
    counters = [ErrorCounter(waveform, payload, period) for _ in contenders]
    for found in synchroniser_for(waveform).run(
        channel.run(transmitter.run(batches(payload, frames)))
    ):
        for receiver, counter in zip(contenders, counters, strict=True):
            counter.process(*Equaliser(receiver).process(found))
    # A frame that was not found counts as all wrong.
    return [1 - (1 - c.symbol_error_rate) * c.frames / frames for c in counters]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=200, help="per SNR")
    parser.add_argument("--error-rate", type=float, default=0.03)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name, antennas, profile, spread_ns, doppler_hz, snrs_db in CASES:
        preset = load_waveform(name)
        waveform = GridWaveform(
            layout=preset.layout, modulation="qam16", sample_rate_hz=preset.sample_rate_hz
        )
        model = ChannelModel(name=profile, delay_spread_s=spread_ns * 1e-9, doppler_hz=doppler_hz)
        named = {
            "ls-lmmse": load_receiver("ls-lmmse", waveform),
            "neural, one pass": load_receiver("neural", waveform, rounds=0),
            "neural": load_receiver("neural", waveform),
        }
        rates = [
            error_rates(waveform, named.values(), model, antennas, snr, args.frames)
            for snr in snrs_db
        ]
        print(f"{name}, {antennas} antennas, {profile} {spread_ns} ns, {doppler_hz} Hz")
        for label, curve in zip(named, np.transpose(rates), strict=True):
            needed = np.interp(
                -np.log(args.error_rate), -np.log(curve + 1e-9), snrs_db, np.nan, np.nan
            )
            print(
                f"  {label:<24}{needed:6.2f} dB   {' '.join(f'{rate:.1e}' for rate in curve)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
