"""Hermitian, positive semi-definite kernels, with their gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from argand.errors import ArgandError, check_range
from argand.nn import power


def waves(points: Tensor, frequencies: Tensor) -> Tensor:
    """exp(j w . z) [..., point, frequency], for w [frequency, axis] in radians per unit."""
    return torch.exp(1j * (points @ frequencies.to(points).mT))


class Kernel(nn.Module):
    """A covariance function. Called with points a and b, it gives k(a, b): [..., a, b], complex."""

    def gradient(self, a: Tensor, b: Tensor) -> Tensor:
        """The gradient of k(a, b) with respect to a: [..., a, b, axis]."""
        raise NotImplementedError


class GaussianKernel(Kernel):
    """exp(-|(a - b) / length|^2 / 2) exp(j direction . (a - b)), which depends on a - b alone.

    Args:
        length, direction: one value, or one for each axis. The direction is in radians per unit.
    """

    length: Tensor
    direction: Tensor

    def __init__(
        self, length: float | Sequence[float] = 1.0, direction: float | Sequence[float] = 0.0
    ) -> None:
        super().__init__()
        self.register_buffer("length", torch.as_tensor(length, dtype=torch.double))
        self.register_buffer("direction", torch.as_tensor(direction, dtype=torch.double))
        check_range("a kernel's length", float(self.length.min()), 1e-30, 1e30)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        apart = a[..., :, None, :] - b[..., None, :, :]
        distance = (apart / self.length.to(a)).square().sum(-1)
        return torch.exp(torch.complex(-distance / 2, (apart * self.direction.to(a)).sum(-1)))

    def gradient(self, a: Tensor, b: Tensor) -> Tensor:
        apart = a[..., :, None, :] - b[..., None, :, :]
        return self(a, b)[..., None] * (1j * self.direction.to(a) - apart / self.length.to(a) ** 2)


class SpectralKernel(Kernel):
    """The sum of spectrum_n exp(j w_n . (a - b)): a channel's covariance, or an array's beam.

    Args:
        frequencies: w [frequency, axis].
        spectrum: [frequency], not negative. By default it is flat, and adds up to one.
    """

    frequencies: Tensor
    spectrum: Tensor

    def __init__(self, frequencies: Tensor, spectrum: Tensor | None = None) -> None:
        super().__init__()
        if spectrum is None:
            spectrum = torch.ones(len(frequencies), dtype=torch.double) / len(frequencies)
        if frequencies.ndim != 2 or spectrum.shape != frequencies.shape[:1] or (spectrum < 0).any():
            raise ArgandError("a kernel needs frequencies [n, axis] and a spectrum [n] of powers")
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("spectrum", spectrum)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return (waves(a, self.frequencies) * self.spectrum.to(a)) @ waves(b, self.frequencies).mH

    def gradient(self, a: Tensor, b: Tensor) -> Tensor:
        slopes = 1j * (self.spectrum[:, None] * self.frequencies).to(a)
        ours, theirs = waves(a, self.frequencies), waves(b, self.frequencies).conj()
        return torch.einsum("...an,...bn,nd->...abd", ours, theirs, slopes)


class LearnedPhaseKernel(Kernel):
    """base(a, b) exp(j (phase(a) - phase(b))), with the phase from a small network.

    The network gives a cosine and a sine, which have no wrap-around to learn across.
    """

    def __init__(self, base: Kernel, axes: int, width: int = 32) -> None:
        super().__init__()
        self.base = base
        self.network = nn.Sequential(
            nn.Linear(axes, width),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, 2),
        )

    def phasor(self, points: Tensor) -> Tensor:
        """exp(j phase(z)) [..., point], for points z [..., point, axis]."""
        return self._pair(points).sgn()

    def collapse(self, points: Tensor) -> Tensor:
        """A penalty against a trivial phase.

        It is one if the phase is the same at all points, and grows as the network's cosine and sine
        leave the unit circle.
        """
        pair = self._pair(points)
        return (power(pair.sgn().mean(-1)) + (pair.abs() - 1).square().mean(-1)).mean()

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.base(a, b) * self._rotation(a, b)

    def gradient(self, a: Tensor, b: Tensor) -> Tensor:
        # Each point's phase depends on that point alone, so one backward pass gives them all.
        slope = torch.func.grad(lambda points: self._pair(points).angle().sum())(a)
        inner = self.base.gradient(a, b) + 1j * self.base(a, b)[..., None] * slope[..., None, :]
        return inner * self._rotation(a, b)[..., None]

    def _rotation(self, a: Tensor, b: Tensor) -> Tensor:
        return self.phasor(a)[..., :, None] * self.phasor(b).conj()[..., None, :]

    def _pair(self, points: Tensor) -> Tensor:
        pair = self.network(points.to(next(self.network.parameters()).dtype))
        return torch.view_as_complex(pair.to(points.dtype))
