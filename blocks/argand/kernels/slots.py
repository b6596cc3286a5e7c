"""The twin of `PilotEvidence`."""

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.target import kernel
from argand.phy.slots import PilotEvidence


@kernel
def _evidence(grids: np.ndarray, firsts: np.ndarray, step: np.uint64) -> np.ndarray:
    result = np.empty(len(grids))
    for f in range(len(grids)):
        total, chance = 0j, 1e-300
        for n in firsts:
            product = np.complex64(0)
            for r in range(grids.shape[1]):
                product += grids[f, r, n + step] * grids[f, r, n].conjugate()
            total += complex(product)
            chance += np.float64(product.real) ** 2 + np.float64(product.imag) ** 2
        result[f] = np.sqrt(2 * (total.real**2 + total.imag**2) / chance)
    return result


class CompiledEvidence(nn.Module):
    def __init__(self, stage: PilotEvidence) -> None:
        super().__init__()
        self._firsts, self._step = stage.firsts.numpy().astype(np.uint64), np.uint64(stage.step)

    def forward(self, grid: Tensor) -> Tensor:
        grids = np.ascontiguousarray(grid.flatten(2).numpy(), np.complex64)
        if grids.shape[2] <= self._firsts[-1] + self._step:
            raise ValueError(f"grids shaped {tuple(grid.shape)} do not hold the pilots")
        return torch.from_numpy(_evidence(grids, self._firsts, self._step))
