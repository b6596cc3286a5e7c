"""Complex layers without a bias, so that each is phase-equivariant: f(cz) = c f(z) for |c| = 1."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def power(z: Tensor) -> Tensor:
    """|z|^2, without the square root of `abs`."""
    return z.real.square() + z.imag.square()


def _weight(outputs: int, *inputs: int) -> nn.Parameter:
    """Circular Gaussian weights that keep the power of a white input."""
    return nn.Parameter(
        torch.randn(outputs, *inputs, dtype=torch.cfloat) / math.prod(inputs) ** 0.5
    )


class ComplexLinear(nn.Module):
    """[..., inputs] -> [..., outputs]"""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _weight(outputs, inputs)

    def forward(self, z: Tensor) -> Tensor:
        return functional.linear(z, self.weight)


class ComplexConv1d(nn.Module):
    """[batch, inputs, length] -> [batch, outputs, length], with zeros beyond both ends."""

    def __init__(self, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.weight = _weight(outputs, inputs, width)

    def forward(self, z: Tensor) -> Tensor:
        # One real convolution with the block matrix [[a, -b], [b, a]]; PyTorch's own takes three.
        a, b = self.weight.real, self.weight.imag
        block = torch.cat([torch.cat([a, -b], 1), torch.cat([b, a], 1)])
        out = functional.conv1d(torch.cat([z.real, z.imag], 1), block, padding="same")
        return torch.complex(*out.chunk(2, 1))


class ModReLU(nn.Module):
    """Shrink each magnitude by its channel's threshold and keep the phase: [batch, channel, ...]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.threshold = nn.Parameter(torch.full((channels,), 0.1))

    def forward(self, z: Tensor) -> Tensor:
        threshold = self.threshold.abs().view(-1, *[1] * (z.ndim - 2))
        return z * functional.relu(1 - threshold * (power(z) + 1e-12).rsqrt())
