"""A set of particles, and the field that they make."""

from dataclasses import dataclass

import torch
from torch import Tensor

from argand.errors import ArgandError
from argand.field.kernels import Kernel
from argand.nn import power


@dataclass(frozen=True)
class Field:
    """psi(z) = sum_i weights_i kernel(z, positions_i). A particle's phase is that of its weight.

    Attributes:
        positions: [..., particle, axis].
        weights: [..., particle], complex.
    """

    kernel: Kernel
    positions: Tensor
    weights: Tensor

    def __post_init__(self) -> None:
        if self.positions.ndim < 2 or self.positions.shape[-2:-1] != self.weights.shape[-1:]:
            raise ArgandError(
                "a field needs positions [..., particle, axis] and weights [..., particle], "
                f"got {list(self.positions.shape)} and {list(self.weights.shape)}"
            )

    def __call__(self, z: Tensor) -> Tensor:
        """The complex field psi [..., point] at points z [..., point, axis]."""
        return (self.kernel(z, self.positions) * self.weights[..., None, :]).sum(-1)

    def __add__(self, other: "Field") -> "Field":
        """The particles of both, under this one's kernel."""
        batch = torch.broadcast_shapes(self._batch, other._batch)
        positions = [field.positions.expand(*batch, -1, -1) for field in (self, other)]
        weights = [field.weights.expand(*batch, -1) for field in (self, other)]
        return Field(self.kernel, torch.cat(positions, -2), torch.cat(weights, -1))

    def value(self, z: Tensor, phase: Tensor | float | None = None) -> Tensor:
        """|psi|^2 [..., point]; or the projection Re(exp(-j phase) psi) on a phase [...]."""
        return power(self(z)) if phase is None else (self(z) * _undo(phase, z)).real

    def gradient(self, z: Tensor, phase: Tensor | float | None = None) -> Tensor:
        """The gradient of `value`: [..., point, axis]. For |psi|^2, 2 Re(conj(psi) grad psi)."""
        slope = (self.kernel.gradient(z, self.positions) * self.weights[..., None, :, None]).sum(-2)
        factor = 2 * self(z).conj() if phase is None else _undo(phase, z)
        return (factor[..., None] * slope).real

    def with_nodes(self, points: Tensor) -> "Field":
        """The nearest field, in the kernel's norm, that is zero at each of these points."""
        inverse = torch.linalg.pinv(self.kernel(points, points), hermitian=True)
        return self + Field(self.kernel, points, -(inverse * self(points)[..., None, :]).sum(-1))

    @property
    def _batch(self) -> torch.Size:
        return torch.broadcast_shapes(self.positions.shape[:-2], self.weights.shape[:-1])


def _undo(phase: Tensor | float, like: Tensor) -> Tensor:
    return torch.exp(-1j * torch.as_tensor(phase, dtype=like.dtype, device=like.device))[..., None]
