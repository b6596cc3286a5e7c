"""Argand: a neural MIMO receiver for software-defined radio."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from argand.errors import ArgandError

if TYPE_CHECKING:
    from argand.api import Received, receive, transmit

__all__ = ["ArgandError", "Received", "receive", "transmit"]


def __getattr__(name: str) -> Any:
    """Import the calls at their first use, so that the command's --help need not."""
    if name not in __all__:
        raise AttributeError(f"module 'argand' has no attribute {name!r}")
    return getattr(import_module("argand.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
