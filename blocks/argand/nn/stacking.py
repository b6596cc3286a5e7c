"""Between complex tensors and real ones that hold all real parts, then all imaginary parts."""

import torch
from torch import Tensor, nn


def stack(z: Tensor, dim: int = 1) -> Tensor:
    """A real tensor twice as long along `dim`: the real parts, then the imaginary parts."""
    return torch.cat([z.real, z.imag], dim)


def unstack(x: Tensor, dim: int = 1) -> Tensor:
    """The inverse of `stack`."""
    return torch.complex(*x.chunk(2, dim))


def block_matrix(weight: Tensor) -> Tensor:
    """For a + jb [outputs, inputs, ...], the real weight [[a, -b], [b, a]] that acts on stacks."""
    return torch.cat([stack(weight, 0), stack(1j * weight, 0)], 1)


def real_parameters(module: nn.Module) -> int:
    """How many real numbers the module learns. A complex one counts twice."""
    return sum(
        parameter.numel() * (1 + parameter.is_complex()) for parameter in module.parameters()
    )


class Stacked(nn.Module):
    """Runs a real module on complex values, with twice the channels along `dim`."""

    def __init__(self, module: nn.Module, dim: int = 1) -> None:
        super().__init__()
        self.module = module
        self.dim = dim

    def forward(self, z: Tensor) -> Tensor:
        return unstack(self.module(stack(z, self.dim)), self.dim)
