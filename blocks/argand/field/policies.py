"""Reading actions out of a field: from |psi|^2, or from its projection on a phase."""

import torch
from torch import Generator, Tensor

from argand.field.particles import Field


def ascend(
    field: Field,
    start: Tensor,
    *,
    phase: Tensor | float | None = None,
    free: Tensor | None = None,
    stride: float = 0.25,
    steps: int = 50,
) -> Tensor:
    """Climb from each point [..., point, axis] to a peak, whatever the field's scale.

    Args:
        free: [axis] bool; those that may move, such as a point's action and not its state.
        stride: the longest step. One that does not gain is halved, and not taken.
    """
    z = start
    height = field.value(start, phase)
    strides = torch.full_like(height, stride)
    for _ in range(steps):
        slope = field.gradient(z, phase) * (1 if free is None else free)
        tried = z + strides[..., None] * torch.nn.functional.normalize(slope, dim=-1, eps=1e-37)
        gained = (reached := field.value(tried, phase)) > height
        z = torch.where(gained[..., None], tried, z)
        height = torch.maximum(reached, height)
        strides = torch.where(gained, strides, strides / 2)
    return z


def boltzmann(
    field: Field,
    candidates: Tensor,
    beta: float,
    generator: Generator | None = None,
    *,
    phase: Tensor | float | None = None,
) -> Tensor:
    """The index [...] of one of candidates [..., point, axis], drawn as exp(beta value)."""
    chances = (beta * field.value(candidates, phase)).softmax(-1)
    drawn = torch.multinomial(chances.reshape(-1, chances.shape[-1]), 1, generator=generator)
    return drawn.view(chances.shape[:-1])
