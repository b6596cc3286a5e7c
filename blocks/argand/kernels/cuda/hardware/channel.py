"""From the arrays in which a GPU keeps its fit, to the channel on every element."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from argand.phy.estimation.design import pilot_design
from argand.phy.estimation.fitting import KnownChannel
from argand.phy.reference import KEPT_PLANS
from argand.waveform import FrameLayout


@lru_cache(KEPT_PLANS)
def _polynomials(layout: FrameLayout, device: torch.device) -> tuple[Tensor, Tensor]:
    """[basis, stream, symbol, order], and [basis, order] whether the channel has that order."""
    design = pilot_design(layout)
    in_time = np.stack(np.broadcast_arrays(design.in_time, design.even_in_time)).astype(np.float32)
    is_used = np.arange(in_time.shape[-1]) < np.array([[design.orders], [np.inf]])
    return torch.from_numpy(in_time).to(device), torch.from_numpy(is_used).to(device)


def whole_channel(
    layout: FrameLayout,
    root: Tensor,
    scale: Tensor,
    basis: Tensor,
    parts: Tensor,
    errors: Tensor,
    phase: Tensor,
) -> KnownChannel:
    """What `Workspace.channel` gives, from the `TurboArrays` of these names."""
    bins = len(layout.subcarriers)
    in_time, is_used = (table[basis] for table in _polynomials(layout, parts.device))
    root = root.to(torch.cfloat) / scale[:, None, None]
    white = torch.complex(*parts[..., :bins].unbind(-2)).where(is_used[..., None, None, None], 0)
    by_order = torch.einsum("frq,fvsqb->frsvb", root, white)
    rotation = torch.complex(*phase[..., : layout.symbols].unbind(2))[..., None]
    h = (in_time * rotation)[:, None] @ by_order
    error_var = in_time.square() @ errors[..., :bins].transpose(1, 2)
    return KnownChannel(h, error_var, root @ root.mH)
