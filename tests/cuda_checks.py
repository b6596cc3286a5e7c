"""CUDA kernels against their PyTorch twins, on a GPU or in Numba's simulator. See test_cuda.py."""

import numpy as np
import torch
from argand.phy.decoding.ldpc import LdpcDecoder
from numba import config

from argand.fec import LdpcCode
from argand.kernels.twins import cuda_twin
from argand.models.weights import load_weights
from argand.phy.detection import LinearDetector, Observation
from argand.waveform import Constellation

DEVICE = "cpu" if config.ENABLE_CUDASIM else "cuda"


def check_detectors():
    rng, constellations = torch.Generator().manual_seed(0), [Constellation(2), Constellation(6)]
    y = torch.randn(2, 3, 9, dtype=torch.cfloat, generator=rng)
    h = torch.randn(2, 3, 2, 9, dtype=torch.cfloat, generator=rng)
    h[..., 4] = 0  # a dead subcarrier
    noise_var, prior = torch.full((2, 9), 0.2), torch.randn(2, 2, 6, 9, generator=rng)
    prior[:, 0, 2:] = 0
    learned = load_weights().detector
    for detector, given in ((LinearDetector(), None), (learned, None), (learned, prior)):
        seen = Observation(y, h, noise_var, constellations, given)
        moved = Observation(*(p.to(DEVICE) if torch.is_tensor(p) else p for p in seen))
        actual = cuda_twin(detector).to(DEVICE)(moved)
        torch.testing.assert_close(actual, detector(seen), rtol=1e-2, atol=1e-2, check_device=False)


def check_decoder():
    rng = np.random.default_rng(0)
    for code, columns in ((LdpcCode(1, 3), 28), (LdpcCode(2, 5), 20)):
        signs = 1.0 - 2 * code.encode(
            rng.integers(2, size=(3, code.info_columns * code.z)), columns
        )
        noisy = signs * np.array([10, 25, 50])[:, None, None] + 14 * rng.standard_normal(
            signs.shape
        )
        llr, decoder = torch.from_numpy(noisy.clip(-60, 60).astype(np.int8)), LdpcDecoder(code, 4)
        assert (cuda_twin(decoder).to(DEVICE)(llr.to(DEVICE)).cpu() == decoder(llr)).all()


if __name__ == "__main__":
    check_detectors()
    check_decoder()
    print("agreed")
