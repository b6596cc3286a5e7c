"""Initial values for complex weights [outputs, inputs, ...].

`torch.nn.init` disagrees with itself here: its uniform scheme has twice the power of its normal.
"""

import torch
from torch import Generator, Tensor


@torch.no_grad()
def complex_normal_(weight: Tensor, gain: float = 1.0, rng: Generator | None = None) -> Tensor:
    """Rayleigh magnitudes and uniform phases, so that a white input's power grows by gain^2.

    Use a gain of sqrt(2) after `CReLU`, which halves the power.
    """
    return weight.normal_(std=gain / weight[0].numel() ** 0.5, generator=rng)


@torch.no_grad()
def unitary_(weight: Tensor, gain: float = 1.0, rng: Generator | None = None) -> Tensor:
    """Random orthonormal rows or columns, scaled to the same power as `complex_normal_` gives."""
    left, _, right = torch.linalg.svd(complex_normal_(weight, rng=rng).flatten(1), False)
    return weight.copy_((left @ right).view_as(weight) * gain * (len(left) / len(right)) ** 0.5)
