"""Complex nonlinearities. `relu` raises on complex input, and `tanh` and `sigmoid` have poles."""

import torch
from torch import Tensor, nn

from argand.nn.losses import power


class CReLU(nn.Module):
    """ReLU on the real and imaginary parts apart. It is not phase-equivariant."""

    def forward(self, z: Tensor) -> Tensor:
        return torch.complex(z.real.relu(), z.imag.relu())


class ModReLU(nn.Module):
    """Shrinks each magnitude by its channel's threshold, and keeps the phase.

    It takes [batch, channel, ...], is phase-equivariant, and has finite gradients at zero.
    """

    def __init__(self, channels: int, threshold: float = 0.1) -> None:
        super().__init__()
        self.threshold = nn.Parameter(torch.full((channels,), threshold))

    def forward(self, z: Tensor) -> Tensor:
        threshold = self.threshold.abs().view(-1, *[1] * (z.ndim - 2))
        return z * (1 - threshold * (power(z) + 1e-12).rsqrt()).relu()
