"""Frames together with the truth about them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Examples(NamedTuple):
    """y = H x + n over a layout's band, timed as a synchroniser would time them.

    Flat channels have the single axis `vector` in place of `symbol, bin`, and their h has neither.

    Attributes:
        y: [frame, rx, symbol, bin].
        x: [frame, stream, symbol, bin]; pilots and data.
        h: [frame, rx, stream, symbol, bin]; None for frames from the air.
        noise_power: [frame]; E|n|^2 on one element and antenna. None where h is.
    """

    y: Tensor
    x: Tensor
    h: Tensor | None = None
    noise_power: Tensor | None = None

    def take(self, frames: Tensor | slice) -> "Examples":
        """Select frames by index or slice."""
        y, x, *truth = self
        return Examples(y[frames], x[frames], *(None if p is None else p[frames] for p in truth))

    def to(self, device: torch.device) -> "Examples":
        y, x, *truth = self
        return Examples(
            y.to(device), x.to(device), *(None if p is None else p.to(device) for p in truth)
        )


class Picked(NamedTuple):
    """Frames for one training step, and each one's count from the start of the schedule."""

    examples: Examples
    numbers: list[int]
