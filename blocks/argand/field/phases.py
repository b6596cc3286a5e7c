"""Things for a particle's phase to mean. Directional and learned phases belong to kernels."""

import math

import torch
from torch import Tensor

from argand.field.kernels import Kernel
from argand.field.particles import Field


def time_phase(time: Tensor | float, horizon: float) -> Tensor:
    """The phase pi time / horizon: experiences close in time add, and a `horizon` apart cancel."""
    return math.pi / horizon * torch.as_tensor(time, dtype=torch.double)


def context_phase(context: Tensor | int, contexts: int) -> Tensor:
    """The phase 2 pi context / contexts, spacing contexts 0, 1, ... evenly round the circle."""
    return 2 * math.pi / contexts * torch.as_tensor(context, dtype=torch.double)


def node_pair(kernel: Kernel, centre: Tensor, reach: Tensor, magnitude: float = 1.0) -> Field:
    """Two particles at `centre` +- `reach` [..., axis] that cancel between them.

    Under a Gaussian kernel of one length, they do so on the whole plane that parts them. Other
    particles spoil that; `Field.with_nodes` allows for them.
    """
    positions = torch.stack([centre + reach, centre - reach], -2)
    at_centre = kernel(centre[..., None, :], positions)[..., 0, :]
    return Field(kernel, positions, magnitude * at_centre.sgn().conj() * centre.new_tensor([1, -1]))
