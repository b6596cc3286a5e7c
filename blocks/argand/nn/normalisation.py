"""Batch normalisation that whitens the real and imaginary parts together."""

import torch
from torch import Tensor, nn


class ComplexBatchNorm(nn.Module):
    """Makes each channel of [batch, channel, ...] circular, with zero mean and unit power.

    With `affine`, a learned real 2x2 matrix and a shift follow, which start as the identity.
    It is not phase-equivariant, once it has learned these or runs on its stored statistics.
    """

    running_mean: Tensor
    running_covariance: Tensor

    def __init__(
        self, channels: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        super().__init__()
        self.eps = eps
        self.momentum = momentum
        identity = torch.eye(2).repeat(channels, 1, 1)
        self.register_buffer("running_mean", torch.zeros(channels, 2, 1))
        self.register_buffer("running_covariance", identity / 2)
        self.weight = nn.Parameter(identity) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels, 2, 1)) if affine else None

    def forward(self, z: Tensor) -> Tensor:
        # Double precision: a real signal at any angle has a singular covariance.
        parts = torch.stack([z.real, z.imag]).movedim(2, 0)
        x = parts.flatten(2).double()  # [channel, 2, value]
        mean, covariance = self.running_mean.double(), self.running_covariance.double()
        if self.training:
            mean = x.mean(-1, keepdim=True)
            covariance = (x - mean) @ (x - mean).mT / x.shape[-1]
            with torch.no_grad():
                self.running_mean.lerp_(mean.to(self.running_mean), self.momentum)
                self.running_covariance.lerp_(covariance.to(self.running_mean), self.momentum)
        x = self._inverse_root(2 * covariance) @ (x - mean)
        if self.weight is not None and self.bias is not None:
            x = self.weight.double() @ x + self.bias
        return torch.complex(*x.to(parts.dtype).view(parts.shape).movedim(0, 2))

    def _inverse_root(self, matrix: Tensor) -> Tensor:
        """In closed form, for symmetric [channel, 2, 2]."""
        eye = torch.eye(2, device=matrix.device)
        trace = matrix[:, :1, :1] + matrix[:, 1:, 1:]
        ridge = self.eps + 1e-6 * trace  # stored statistics are only exact to their own size
        matrix = matrix + ridge * eye
        trace = trace + 2 * ridge
        root = (matrix[:, :1, :1] * matrix[:, 1:, 1:] - matrix[:, :1, 1:] ** 2).sqrt()
        return ((trace + root) * eye - matrix) / (root * (trace + 2 * root).sqrt())
