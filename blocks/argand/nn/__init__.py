"""Neural networks on native complex tensors. docs/networks.md is the guide."""

from argand.nn.activations import CReLU, ModReLU
from argand.nn.init import complex_normal_, unitary_
from argand.nn.layers import ComplexConv1d, ComplexConv2d, ComplexLinear
from argand.nn.losses import bit_cross_entropy, gaussian_nll, mse, nmse, power
from argand.nn.normalisation import ComplexBatchNorm
from argand.nn.stacking import Stacked, block_matrix, real_parameters, stack, unstack

__all__ = [
    "CReLU",
    "ComplexBatchNorm",
    "ComplexConv1d",
    "ComplexConv2d",
    "ComplexLinear",
    "ModReLU",
    "Stacked",
    "bit_cross_entropy",
    "block_matrix",
    "complex_normal_",
    "gaussian_nll",
    "mse",
    "nmse",
    "power",
    "real_parameters",
    "stack",
    "unitary_",
    "unstack",
]
