"""Nulling a narrowband interferer in a workspace. It is rare, so it uses the PyTorch stage."""

import numpy as np
import torch
from torch import Tensor

from argand.kernels.cpu.arrays import Arrays
from argand.phy.estimation.narrowband import measure_narrowband
from argand.phy.estimation.noise import mix_antennas


def null_interferer(frame: int, work: Arrays, change: np.ndarray, quiet: Tensor) -> None:
    """Measure it, whiten the frame's y and channel against it, and set `trust`.

    Args:
        change: [rx, rx]; what has whitened the rest anew since `residual` was found.
        quiet: [bin], as `quiet_bins` gives it.
    """

    def planes(array: np.ndarray) -> Tensor:
        """A view [row, rx, part, bin]."""
        return torch.from_numpy(array[frame]).flatten(0, -4)[..., : len(quiet)]

    def grid(array: np.ndarray) -> Tensor:
        """[1, rx, row, bin] complex."""
        return torch.complex(*planes(array).unbind(2)).transpose(0, 1)[None].contiguous()

    residual = mix_antennas(torch.from_numpy(change)[None], grid(work.residual))
    narrowband = measure_narrowband(residual, quiet[None])
    for array in (work.white, work.parts):
        nulled = torch.view_as_real(narrowband.whiten(grid(array))[0])
        planes(array).copy_(nulled.permute(1, 0, 3, 2))
    work.trust[frame, : len(quiet)] = narrowband.trust().square().flatten().numpy()
