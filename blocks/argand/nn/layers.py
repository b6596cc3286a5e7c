"""Complex linear maps.

They have no bias unless asked, so that each is phase-equivariant: f(cz) = c f(z) for |c| = 1.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from argand.nn.init import complex_normal_
from argand.nn.stacking import Stacked, block_matrix, stack, unstack


class _ComplexMap(nn.Module):
    def __init__(self, shape: tuple[int, ...], bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(complex_normal_(torch.empty(shape, dtype=torch.cfloat)))
        self.bias = nn.Parameter(torch.zeros(shape[0], dtype=torch.cfloat)) if bias else None

    def _real_bias(self) -> Tensor | None:
        return None if self.bias is None else stack(self.bias, 0)

    def _loaded(self, real: nn.Module, dim: int) -> Stacked:
        values = {"weight": block_matrix(self.weight), "bias": self._real_bias()}
        real.load_state_dict(
            {k: v.detach() for k, v in values.items() if v is not None}, assign=True
        )
        return Stacked(real, dim)


class ComplexLinear(_ComplexMap):
    """A dense layer with complex weights: [..., inputs] -> [..., outputs]."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__((outputs, inputs), bias)

    def forward(self, z: Tensor) -> Tensor:
        return functional.linear(z, self.weight, self.bias)

    def to_real(self) -> Stacked:
        """The same map as a real layer, whose weights are twice as many and free to differ."""
        outputs, inputs = self.weight.shape
        return self._loaded(nn.Linear(2 * inputs, 2 * outputs, self.bias is not None), -1)


class _ComplexConv(_ComplexMap):
    """`padding` is "same" unless given. Other `options` are `stride` and `dilation`."""

    _axes: ClassVar[int]
    _real: ClassVar[Callable[..., nn.Module]]
    _convolve: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int | tuple[int, ...],
        bias: bool = False,
        **options: Any,
    ) -> None:
        sizes = (size,) * self._axes if isinstance(size, int) else size
        super().__init__((outputs, inputs, *sizes), bias)
        self.options = {"padding": "same"} | options

    def forward(self, z: Tensor) -> Tensor:
        # One real convolution with the block matrix; PyTorch's own complex one takes three.
        weight, bias = block_matrix(self.weight), self._real_bias()
        return unstack(type(self)._convolve(stack(z), weight, bias, **self.options))

    def to_real(self) -> Stacked:
        """The same map as a real layer, whose weights are twice as many and free to differ."""
        outputs, inputs, *sizes = self.weight.shape
        options = self.options | {"bias": self.bias is not None}
        return self._loaded(type(self)._real(2 * inputs, 2 * outputs, sizes, **options), 1)


class ComplexConv1d(_ComplexConv):
    """A complex convolution: [batch, inputs, length] -> [batch, outputs, length].

    `options` are `stride`, `dilation` and `padding`, which is "same" by default.
    """

    _axes = 1
    _real = nn.Conv1d
    _convolve = functional.conv1d


class ComplexConv2d(_ComplexConv):
    """As `ComplexConv1d`: [batch, inputs, height, width] -> [batch, outputs, height, width]."""

    _axes = 2
    _real = nn.Conv2d
    _convolve = functional.conv2d
