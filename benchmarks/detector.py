"""The compiled detectors beside Sionna's, on one thread: 16-QAM, with soft bits.

Each gets the same received vectors, and is timed by its fastest call. Sionna is given a noise
covariance for each vector, as its interface asks; Argand whitens once per frame, before this.
"""

import timeit

import torch
from sionna.phy import mimo

from argand.io.weights import load_weights
from argand.kernels import compiled
from argand.phy.detection import LinearDetector, Observation
from argand.waveform import Constellation

VECTORS, NOISE_VAR = 4096, 0.05


def million_per_second(call, repeats):
    call()
    return VECTORS / min(timeit.repeat(call, number=1, repeat=repeats)) / 1e6


def compare(streams, antennas, rng):
    y, h = (
        torch.randn(1, antennas, *shape, VECTORS, dtype=torch.cfloat, generator=rng)
        for shape in ((), (streams,))
    )
    seen = Observation(y, h, torch.full((1, VECTORS), NOISE_VAR), [Constellation(4)] * streams)
    covariance = NOISE_VAR * torch.eye(antennas, dtype=torch.cfloat).repeat(VECTORS, 1, 1)
    theirs = y[0].T.contiguous(), h[0].permute(2, 0, 1).contiguous(), covariance
    for name, own, peer in (
        ("LMMSE", LinearDetector(), mimo.LinearDetector("lmmse", "bit", "maxlog", "qam", 4)),
        ("EP", load_weights().detector, mimo.EPDetector("bit", 4)),
    ):
        kernel = compiled(own)
        ours = million_per_second(lambda kernel=kernel: kernel(seen), 500)
        sionna = million_per_second(lambda peer=peer: peer(*theirs), 8)
        print(
            f"{streams} streams, {antennas} antennas, {name}: Argand {ours:.1f}, "
            f"Sionna {sionna:.3f} million vectors/s: {ours / sionna:.0f} times",
            flush=True,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for size in ((2, 2), (2, 4), (4, 4), (8, 8)):
        compare(*size, torch.Generator().manual_seed(0))
