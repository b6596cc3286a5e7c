"""The twins of `PilotEvidence` and `DelayProfile`."""

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.cpu.algebra import multiply
from argand.kernels.cpu.fft import FftPlan, fft, plan
from argand.kernels.target import kernel
from argand.phy.sync.slots import DelayProfile, PilotEvidence


@kernel
def _evidence(grids: np.ndarray, firsts: np.ndarray, step: np.uint64) -> np.ndarray:
    result = np.empty(len(grids), np.complex128)
    for f in range(len(grids)):
        total, chance = 0j, 1e-300
        for n in firsts:
            product = np.complex64(0)
            for r in range(grids.shape[1]):
                product += grids[f, r, n + step] * grids[f, r, n].conjugate()
            total += complex(product)
            chance += np.float64(product.real) ** 2 + np.float64(product.imag) ** 2
        result[f] = total * np.sqrt(2 / chance)
    return result


class CompiledEvidence(nn.Module):
    """`PilotEvidence` as a CPU kernel."""

    def __init__(self, stage: PilotEvidence) -> None:
        super().__init__()
        self._firsts = stage.firsts.numpy().astype(np.uint64)
        self._step = np.uint64(stage.step)

    def forward(self, grid: Tensor) -> Tensor:
        """See `PilotEvidence.forward`."""
        grids = np.ascontiguousarray(grid.flatten(2).numpy(), np.complex64)
        if grids.shape[2] <= self._firsts[-1] + self._step:
            raise ValueError(f"grids shaped {tuple(grid.shape)} do not hold the pilots")
        return torch.from_numpy(_evidence(grids, self._firsts, self._step))


@kernel
def _profile(
    grids: np.ndarray, probes: np.ndarray, lags: np.ndarray, fft_plan: FftPlan
) -> np.ndarray:
    bins = grids.shape[3]
    result = np.zeros((len(grids), len(lags)), np.float32)
    scratch = np.empty((2, fft_plan.twiddles.size), np.complex64)
    for f in range(len(grids)):
        for r in range(grids.shape[1]):
            for s in range(len(probes)):
                for k in range(grids.shape[2]):
                    multiply(grids[f, r, k], probes[s, k], scratch[0, :bins])
                    scratch[0, bins:] = 0
                    echoes = scratch[fft(scratch, fft_plan)]
                    for n, lag in enumerate(lags):  # a forward transform reverses time
                        result[f, n] += echoes[-lag].real ** 2 + echoes[-lag].imag ** 2
        total = result[f].sum() + 1e-37
        for n in range(len(lags)):
            result[f, n] /= total
    return result


class CompiledProfile(nn.Module):
    """`DelayProfile` as a CPU kernel."""

    def __init__(self, stage: DelayProfile) -> None:
        super().__init__()
        self._probes = stage.probes.numpy()
        self._lags = stage.lags.numpy()
        self._plan = plan(stage.fft_size)

    def forward(self, grid: Tensor) -> Tensor:
        """See `DelayProfile.forward`."""
        grids = np.ascontiguousarray(grid.numpy(), np.complex64)
        if grids.shape[2:] != self._probes.shape[1:]:
            raise ValueError(f"grids shaped {grids.shape} do not hold the pilots")
        return torch.from_numpy(_profile(grids, self._probes, self._lags, self._plan))
