"""The noise covariance across antennas, and whitening by it."""

import torch
from torch import Tensor

from argand.nn import power

NOISE_FLOOR = 1e-5
"""Noise is never taken as less than this share of an antenna's power: float32 detectors need it."""


def noise_covariance(scatter: Tensor, count: float, antenna_power: Tensor) -> Tensor:
    """A well-conditioned estimate of E[n n^H].

    Correlations between antennas are shrunk by the share of them that chance would explain.

    Args:
        scatter: [frame, rx, rx]; the sum of r r^H over residuals.
        count: their degrees of freedom.
        antenna_power: [frame, rx]; received power, which sets the floor.
    Returns:
        [frame, rx, rx], positive definite even with a dead antenna.
    """
    antennas = scatter.shape[-1]
    floor = NOISE_FLOOR * (antenna_power + 1e-4 * antenna_power.mean(-1, keepdim=True)) + 1e-30
    variance = scatter.diagonal(dim1=-2, dim2=-1).real / count + floor
    scale = variance.sqrt()[..., None] * variance.sqrt()[..., None, :]
    eye = torch.eye(antennas, device=scatter.device)
    correlation = scatter / (count * scale) * (1 - eye)
    chance = antennas * (antennas - 1) / count
    measured = power(correlation).sum((-2, -1), keepdim=True)
    shrink = (chance / (measured + 1e-9)).clamp(1e-4, 1)
    return scale * ((1 - shrink) * correlation + eye)


def whitener(covariance: Tensor) -> Tensor:
    """W with W C W^H = I: [frame, rx, rx]."""
    root = torch.linalg.cholesky_ex(covariance).L
    eye = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
    return torch.linalg.solve_triangular(root, eye, upper=False)


def mix_antennas(matrix: Tensor, values: Tensor) -> Tensor:
    """Apply [frame, rx, rx] to the antenna axis of [frame, rx, ...]."""
    return (matrix.to(values.dtype) @ values.flatten(2)).view(values.shape)


def scatter_matrix(residual: Tensor) -> Tensor:
    """The sum of r r^H over all axes after the antennas: [frame, rx, ...] -> [frame, rx, rx]."""
    rows = residual.flatten(2)
    return rows @ rows.mH
