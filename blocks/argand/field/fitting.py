"""Finding a field's weights, or its kernel's phase, from samples at points [..., point, axis]."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from argand.field.kernels import Kernel, LearnedPhaseKernel
from argand.field.particles import Field
from argand.nn import power


def posterior(prior: Tensor, gram: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and covariance of c in y = A c + n, from c's prior covariance, A^H A and A^H y.

    The noise is white and of unit power. The prior may be singular. This is the one solver behind
    `fit_ridge` and the receiver's channel estimator.
    """
    system = prior @ gram + torch.eye(prior.shape[-1], device=prior.device)
    covariance = torch.linalg.solve_ex(system, prior).result
    return covariance @ right, covariance


def _ridge(gram: Tensor, targets: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the dual problem. Returns (K + 1 / precision)^-1 y, and that inverse."""
    prior = torch.diag_embed(precision.expand(targets.shape)).to(gram.dtype)
    weights, inverse = posterior(prior, gram, targets.to(gram.dtype)[..., None])
    return weights[..., 0], inverse


def fit_ridge(
    kernel: Kernel,
    points: Tensor,
    targets: Tensor,
    ridge: float = 1e-3,
    counts: Tensor | None = None,
) -> Field:
    """The field that minimises the sum of counts |psi - targets|^2, plus `ridge` times its norm."""
    precision = (points.new_ones(()) if counts is None else counts) / ridge
    weights, _ = _ridge(kernel(points, points), targets, precision)
    return Field(kernel, points, weights)


class _Misfit(NamedTuple):
    psi: Tensor
    power_error: Tensor
    phase_error: Tensor
    cost: Tensor


def fit_power(
    start: Field,
    points: Tensor,
    values: Tensor,
    *,
    phases: Tensor | float = 0.0,
    phase_penalty: float = 0.0,
    ridge: float = 1e-6,
    counts: Tensor | None = None,
    steps: int = 40,
) -> Field:
    """Refit the weights c, by Levenberg and Marquardt's method, to minimise

        sum counts (|psi|^2 - values)^2 + ridge |c|^2 + phase_penalty sum (arg c - phases)^2

    with the last difference taken round the circle. That is not convex, so `start` matters: real
    weights are a saddle. Without a penalty the global phase is free, and is fixed so that the sum
    of c exp(-j phases) is real and positive.
    """
    design = start.kernel(points, start.positions)
    root = values.new_ones(()) if counts is None else counts.sqrt()
    undo = torch.exp(-1j * torch.as_tensor(phases, dtype=points.dtype, device=points.device))
    count = design.shape[-1]

    def misfits(c: Tensor) -> _Misfit:
        psi = (design * c[..., None, :]).sum(-1)
        power_error = root * (power(psi) - values)
        phase_error = (c * undo).angle()
        penalties = ridge * power(c) + phase_penalty * phase_error**2
        cost = power_error.square().sum(-1) + penalties.sum(-1)
        return _Misfit(psi, power_error, phase_error, cost)

    def real(rows: Tensor) -> Tensor:
        """Re(rows . c) as a row for c's real and then its imaginary parts."""
        return torch.cat([rows.real, -rows.imag], -1)

    cost = misfits(start.weights).cost
    c = start.weights.to(design.dtype).expand(*cost.shape, count)
    damping = torch.full_like(cost, 0.1)
    eye = torch.eye(2 * count, dtype=points.dtype, device=points.device)
    for _ in range(steps):
        psi, power_error, phase_error, cost = misfits(c)
        rows = real(2 * (root * psi.conj())[..., None] * design)
        normal = rows.mT @ rows
        slope = rows.mT @ power_error[..., None] + ridge * real(c.conj())[..., None]
        scale = normal.diagonal(dim1=-2, dim2=-1).mean(-1) * damping + ridge + 1e-30
        if phase_penalty:
            rows = real(torch.diag_embed(-1j * c.conj() / (power(c) + 1e-12)))
            normal = normal + phase_penalty * rows.mT @ rows
            slope = slope + phase_penalty * rows.mT @ phase_error[..., None]
        step = torch.linalg.solve_ex(normal + scale[..., None, None] * eye, slope).result[..., 0]
        tried = c - torch.complex(step[..., :count], step[..., count:])
        better = misfits(tried).cost < cost
        c = torch.where(better[..., None], tried, c)
        damping = damping * torch.where(better, 0.3, 4)
    if not phase_penalty:
        c = c * torch.exp(-1j * (c * undo).sum(-1, keepdim=True).angle())
    return replace(start, weights=c)


def learn_phase(
    kernel: LearnedPhaseKernel,
    points: Tensor,
    targets: Tensor,
    *,
    ridge: float = 1e-2,
    collapse_penalty: float = 0.05,
    steps: int = 400,
    learning_rate: float = 0.02,
) -> Field:
    """Train the kernel's phase in place on the leave-one-out error, and then fit the targets."""
    optimiser = torch.optim.Adam(kernel.parameters(), learning_rate)
    level = power(targets).mean()
    for _ in range(steps):
        weights, inverse = _ridge(kernel(points, points), targets, points.new_tensor(1 / ridge))
        left_out = weights / inverse.diagonal(dim1=-2, dim2=-1)  # each one's error, without it
        loss = power(left_out).mean() / level + collapse_penalty * kernel.collapse(points)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        return fit_ridge(kernel, points, targets, ridge)
