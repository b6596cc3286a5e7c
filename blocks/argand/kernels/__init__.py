"""Compiled twins of the hot functions in `argand.phy`."""

from argand.kernels.twins import compiled

__all__ = ["compiled"]
