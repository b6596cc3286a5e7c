"""A field that is learned from experience as it comes, in bounded memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from argand.errors import ArgandError, check_choice, check_range
from argand.field.fitting import fit_power, fit_ridge
from argand.field.kernels import Kernel
from argand.field.particles import Field

_AT_ONCE = 256  # new points, as merging takes the square of their number


class Memory:
    """Each experience becomes a particle. Past `capacity`, those that are most alike are merged.

    Args:
        batch: the shape of so many independent memories.
        fit: `amplitude` fits psi to value exp(j phase), to be read by projection. `power` fits
            |psi|^2 to the value, from the last weights on, and keeps the global phase fixed.
        phase_penalty: for `power`; see `fit_power`.
        keep: the share of its weight that an experience keeps at each later update.

    Attributes:
        field: as of the last update, in double precision.
    """

    def __init__(
        self,
        kernel: Kernel,
        axes: int,
        capacity: int,
        *,
        batch: Sequence[int] = (),
        fit: str = "amplitude",
        ridge: float = 1e-3,
        phase_penalty: float = 0.0,
        keep: float = 1.0,
        device: torch.device | str = "cpu",
    ) -> None:
        check_choice("fit", fit, ("amplitude", "power"))
        check_range("capacity", capacity, 1, 4096)
        check_range("ridge", ridge, 1e-30, 1e30)
        check_range("keep", keep, 0, 1)
        self.capacity = capacity
        self._fit = fit
        self._keep = keep
        self._ridge = ridge
        self._phase_penalty = phase_penalty
        self._counts = torch.zeros(*batch, 0, dtype=torch.double, device=device)
        self._values = self._counts
        self._targets = self._counts * 1j
        self.field = Field(kernel, self._counts.new_zeros(*batch, 0, axes), self._targets)

    @torch.no_grad()
    def update(
        self,
        points: Tensor,
        values: Tensor,
        phases: Tensor | float = 0.0,
        counts: Tensor | float = 1.0,
    ) -> Field:
        """Take in points [*batch, point, axis], and refit. A count of zero leaves a point out."""
        shape = (*self._counts.shape[:-1], points.shape[-2])
        axes = self.field.positions.shape[-1]
        if points.shape[-1] != axes:
            raise ArgandError(f"this memory's points have {axes} axes, got {points.shape[-1]}")
        points = points.to(self._counts).expand(*shape, axes)
        values, phases, counts = (
            torch.as_tensor(column, dtype=torch.double, device=points.device).expand(shape)
            for column in (values, phases, counts)
        )
        if not (points.sum(-1) + (values + phases + counts)).isfinite().all() or (counts < 0).any():
            raise ArgandError("an experience holds NaN or infinite values, or a negative count")
        self._counts = self._keep * self._counts
        for first in range(0, shape[-1], _AT_ONCE):
            some = slice(first, first + _AT_ONCE)
            self._add(points[..., some, :], values[..., some], phases[..., some], counts[..., some])
        self.field = self._refitted()
        return self.field

    def _add(self, points: Tensor, values: Tensor, phases: Tensor, counts: Tensor) -> None:
        # A new particle starts with what the field lacks there, a little off any saddle.
        lack = (values - self.field.value(points)).clamp(
            min=0
        ).sqrt() / 2 + 1e-3 * values.abs().sqrt()
        nudge = 0.3 * torch.sin(
            math.e * torch.arange(1, values.shape[-1] + 1).to(points) + self._counts.sum(-1, True)
        )
        self.field += Field(
            self.field.kernel, points, torch.polar(lack * (counts > 0), phases + nudge)
        )
        self._counts = torch.cat([self._counts, counts], -1)
        self._values = torch.cat([self._values, values], -1)
        self._targets = torch.cat([self._targets, values * torch.exp(1j * phases)], -1)
        if self._counts.shape[-1] > self.capacity:
            self._merge()

    def _refitted(self) -> Field:
        field = self.field
        counts = self._counts
        if self._fit == "amplitude":
            return fit_ridge(field.kernel, field.positions, self._targets, self._ridge, counts)
        settings = {"ridge": self._ridge, "phase_penalty": self._phase_penalty}
        phases = self._targets.angle()
        return fit_power(
            field, field.positions, self._values, phases=phases, counts=counts, steps=12, **settings
        )

    def _merge(self) -> None:
        field = self.field
        counts = self._counts + 1e-12
        members = _clusters(
            field.kernel(field.positions, field.positions).real, counts, self.capacity
        )
        shares = members * counts[..., None, :] / (members @ counts[..., None])

        def mixed(matrix: Tensor, values: Tensor) -> Tensor:
            return (matrix * values[..., None, :]).sum(-1)

        self.field = Field(field.kernel, shares @ field.positions, mixed(members, field.weights))
        self._values, self._targets = mixed(shares, self._values), mixed(shares, self._targets)
        self._counts = mixed(members, self._counts)


def _clusters(gram: Tensor, counts: Tensor, wanted: int) -> Tensor:
    """[..., cluster, particle], one for members: Ward's rule, at the distances of the kernel."""
    batch = counts.shape[:-1]
    size = counts.shape[-1]
    gram = gram.reshape(-1, size, size)
    counts = counts.reshape(-1, size).clone()
    norms = gram.diagonal(dim1=1, dim2=2)
    rows = torch.arange(len(gram), device=gram.device)
    apart = (norms[:, None] + norms[..., None] - 2 * gram).clamp(min=0) + 1e-9
    cost = apart / (1 / counts[:, None] + 1 / counts[..., None])
    cost.diagonal(dim1=1, dim2=2).fill_(math.inf)
    members = torch.eye(size).to(gram).repeat(len(gram), 1, 1)
    for _ in range(size - wanted):
        a, b = torch.unravel_index(cost.flatten(1).argmin(1), (size, size))
        first = counts[rows, a, None]
        second = counts[rows, b, None]
        least = cost[rows, a, b, None]
        joint = (
            (first + counts) * cost[rows, a] + (second + counts) * cost[rows, b] - counts * least
        )
        cost[rows, a] = cost[rows, :, a] = joint / (first + second + counts)
        cost[rows, b] = cost[rows, :, b] = math.inf
        counts[rows, a] += second[:, 0]
        members[rows, a] += members[rows, b]
        members[rows, b] = 0
    return members[members.any(2)].view(*batch, wanted, size)
