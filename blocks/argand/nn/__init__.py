"""Layers on native complex tensors."""

from argand.nn.layers import ComplexConv1d, ComplexLinear, ModReLU, power

__all__ = ["ComplexConv1d", "ComplexLinear", "ModReLU", "power"]
