"""The SNR that each receiver needs for a symbol error rate, from raw samples on TDL channels.

The networks were trained on other channels. All receivers get the same frames, and the rows between
`ls-lmmse` and `neural` each take one part away.
"""

import argparse
import copy

import numpy as np
import torch

from argand.io.weights import load_weights
from argand.kernels import compiled
from argand.phy.detection import LearnedEpDetector, LinearDetector
from argand.phy.estimation import KernelEstimator
from argand.phy.receiver import Receiver
from argand.receivers import load_receiver
from argand.stream.receiving import Equaliser, synchroniser_for
from argand.stream.transmitting import Transmitter
from argand.waveform import Waveform, load_waveform
from argand_sim.channels import ChannelModel
from argand_sim.scoring import ErrorCounter, batches, random_payloads
from argand_sim.stream import Channel

# Waveform, antennas, model, delay spread in ns, Doppler in Hz, and the SNRs to try in dB.
CASES = [
    ("burst-1x1", 1, "tdl-b", 300, 30, range(12, 34, 3)),
    ("burst-2x2", 2, "tdl-a", 100, 100, range(12, 34, 3)),
    ("burst-2x2", 4, "tdl-d", 30, 200, range(12, 34, 3)),
    ("burst-4x4", 4, "tdl-c", 100, 50, range(9, 34, 4)),
]


def receivers(waveform: Waveform) -> dict[str, Receiver]:
    networks = load_weights()
    # The complex layers with their imaginary parts removed, and everything else as trained.
    real_only = copy.deepcopy(networks)
    for weight in real_only.parameters():
        if weight.is_complex():
            weight.imag.zero_()

    def variant(spectrum=networks.spectrum, detector=networks.detector, rounds=1):
        estimator = KernelEstimator(waveform.layout, spectrum)
        return Receiver(
            waveform.layout, waveform.constellations, estimator, compiled(detector), rounds
        )

    return {
        "ls-lmmse": load_receiver("ls-lmmse", waveform),
        "neural": load_receiver("neural", waveform),
        "no decision round": variant(rounds=0),
        "no round, broad kernel": variant(spectrum=None, rounds=0),
        "no round, real weights": variant(real_only.spectrum, real_only.detector, rounds=0),
        "no round, plain EP": variant(detector=LearnedEpDetector(), rounds=0),
        "no round, LMMSE": variant(detector=LinearDetector(), rounds=0),
    }


def error_rates(waveform, contenders, model, antennas, snr_db, frames):
    transmitter, payload = Transmitter(waveform), random_payloads(waveform.payload_bytes, seed=1)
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
        waveform = load_waveform(name)
        model = ChannelModel(name=profile, delay_spread_s=spread_ns * 1e-9, doppler_hz=doppler_hz)
        named = receivers(waveform)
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
