"""Compiled twins of the hot stages in `argand.phy`."""

from argand.kernels.choosing import compiled, placed

__all__ = ["compiled", "placed"]
