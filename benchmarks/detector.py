"""The compiled detectors beside Sionna's, on one thread: 16-QAM, with soft bits.

Each gets the same received vectors, and is timed by its fastest call at its best batch size.
Sionna is given a noise covariance for each vector, as its interface asks; Argand whitens once per
frame, before this.
"""

import timeit

import numpy as np
import torch
from sionna.phy import mimo

from argand.kernels import compiled
from argand.models.weights import load_weights
from argand.phy.detection import LinearDetector, Observation
from argand.waveform import Constellation

BATCHES = (1000, 4000, 16000)
NOISE_VAR = 0.05


def rates(kernel, peer, streams, antennas, vectors):
    """Million vectors per second of kernel and peer, timed alternately to share any load."""
    rng = torch.Generator().manual_seed(0)
    y = torch.randn(1, antennas, vectors, dtype=torch.cfloat, generator=rng)
    h = torch.randn(1, antennas, streams, vectors, dtype=torch.cfloat, generator=rng)
    seen = Observation(y, h, torch.full((1, vectors), NOISE_VAR), [Constellation(4)] * streams)
    covariance = NOISE_VAR * torch.eye(antennas, dtype=torch.cfloat).repeat(vectors, 1, 1)
    theirs = y[0].T.contiguous(), h[0].permute(2, 0, 1).contiguous(), covariance
    calls = (lambda: kernel(seen), 50), (lambda: peer(*theirs), 1)
    seconds = [
        [min(timeit.repeat(call, number=1, repeat=n)) for call, n in calls] for _ in range(5)
    ]
    return vectors / np.min(seconds, 0) / 1e6


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name, detector, peer in (
        ("LMMSE", LinearDetector(), mimo.LinearDetector("lmmse", "bit", "maxlog", "qam", 4)),
        ("EP", load_weights().detector, mimo.EPDetector("bit", 4)),
    ):
        for streams, antennas in ((2, 2), (2, 4), (4, 4), (8, 8)):
            ours, sionna = np.max(
                [rates(compiled(detector), peer, streams, antennas, n) for n in BATCHES], 0
            )
            print(
                f"{name}, {streams} streams, {antennas} antennas: Argand {ours:.1f}, "
                f"Sionna {sionna:.3f} million vectors/s: {ours / sionna:.0f} times",
                flush=True,
            )


if __name__ == "__main__":
    main()
