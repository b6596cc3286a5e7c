"""Compiled twins of the hot stages in `argand.phy`."""

from argand.kernels.twins import compiled, placed

__all__ = ["compiled", "placed"]
