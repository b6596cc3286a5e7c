"""A field's magnitude and phase, side by side: |psi|^2 alone would hide how it interferes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from argand.errors import ArgandError
from argand.field.particles import Field


@torch.no_grad()
def plot_field(
    field: Field, limits: Sequence[tuple[float, float]], axes: Sequence[Any], **style: Any
) -> None:
    """Draw one field over one or two axes, each between its `limits`, on two Matplotlib axes."""
    if field.weights.ndim > 1 or not len(limits) == field.positions.shape[-1] <= 2:
        raise ArgandError("a plot takes one field of one or two axes, and limits for each")
    ticks = [torch.linspace(*span, 401 if len(limits) == 1 else 121) for span in limits]
    grid = torch.stack(torch.meshgrid(*ticks, indexing="xy"), -1)
    psi = field(grid.reshape(-1, len(limits)).to(field.positions)).view(grid.shape[:-1]).cpu()
    # Rounding must not flip a negative number's phase to -pi, nor give zero one.
    level = psi.abs().max()
    phase = (psi + 1e-6j * level).angle().where(psi.abs() > 1e-4 * level, math.nan)
    for panel, values, title in zip(axes, (psi.abs(), phase), ("magnitude", "phase"), strict=True):
        panel.set_title(f"{title} of ψ")
        if len(limits) == 1:
            panel.plot(ticks[0], values, **style)
        else:
            colours = (
                {"cmap": "twilight", "vmin": -math.pi, "vmax": math.pi} if values is phase else {}
            )
            panel.figure.colorbar(panel.pcolormesh(*ticks, values, **colours, **style), ax=panel)
            panel.set_aspect("equal")
