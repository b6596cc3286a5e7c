"""The shapes that an amplifier's distortion can take: learnt, or polynomial.

An amplifier turns the envelope s(t) into g s(t) + d(t), and d is a short sum of shapes:

    d = sum over k of  c_k shape_k(s, s')

The slope s' stands for a short memory. A receiver has only soft decisions, whose envelope is s less
an error of the variance `doubt`, so a shape is the mean over that error. Shapes are
phase-equivariant, and scaled so that the c_k of ordinary amplifiers have about unit variance.

Both models take s and s' [stream, symbol, sample] at unit power and `doubt` [stream, symbol, 1].
They give [stream, shape, symbol, sample].
"""

import torch
from torch import Tensor, nn

from argand.nn import ComplexLinear, power

SHAPES, GATES = 5, 8
CARRIERS = 3  # s, s' and s^2 conj(s'): all that is equivariant and of at most first order in s'


class AmplifierNetwork(nn.Module):
    """Real gates of |s| and the doubt open the carriers, and a complex layer mixes the products."""

    def __init__(self) -> None:
        super().__init__()
        self.gates = nn.Linear(3, GATES)
        self.mix = ComplexLinear(CARRIERS * GATES, SHAPES)
        with torch.no_grad():  # start with knees all along the envelope's range
            self.gates.weight[:] = torch.tensor([1.5, 0, 0])
            self.gates.bias[:] = -torch.linspace(0.3, 3.3, GATES)
            self.mix.weight.mul_(0.1)

    def forward(self, s: Tensor, slope: Tensor, doubt: Tensor) -> Tensor:
        level = power(s)
        magnitude = (level + doubt + 1e-6).sqrt()
        opening = self.gates(
            torch.stack([magnitude, doubt.expand_as(level), doubt * magnitude], -1)
        )
        gates = opening * (1 + opening.square()).rsqrt()
        carriers = torch.stack([s, slope, s * s * slope.conj() / (1 + level)], -1)
        return self.mix((carriers[..., None] * gates[..., None, :]).flatten(-2)).movedim(-1, 1)


class AmplifierPolynomial(nn.Module):
    """Odd orders to the seventh, and the two third-order terms of a short memory.

    They are the complex Hermite polynomials, which are orthogonal on Gaussian signals (Raich and
    Zhou, 2004). Their mean over the doubt is the same polynomial for the power that is left.
    """

    def forward(self, s: Tensor, slope: Tensor, doubt: Tensor) -> Tensor:
        p, v = power(s), 1 - doubt
        shapes = [
            0.1 * s * (p - 2 * v),
            0.01 * s * (p * p - 6 * p * v + 6 * v**2),
            0.001 * s * (p**3 - 12 * p * p * v + 36 * p * v**2 - 24 * v**3),
            0.01 * slope * (p - v),
            0.01 * s * s * slope.conj(),
        ]
        return torch.stack(shapes, 1)
