"""The bits behind the symbols that were sent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from argand.phy.detection import Detection
from argand.waveform import Constellation, Waveform


def bit_signs(x: Tensor, constellations: Sequence[Constellation]) -> Tensor:
    """Symbols [frame, stream, element] -> 1 - 2 * bit, shaped as a detector's LLRs."""
    return Detection.of(x, torch.ones_like(x.real), constellations).llr.sign()


def data_mask(waveform: Waveform) -> Tensor:
    """[symbol, bin] bool. It is all false if the waveform's frames differ in their format."""
    layout = waveform.layout
    return torch.as_tensor(layout.data[:, layout.band] & (not waveform.varies_by))


def data_bits(x: Tensor, waveform: Waveform) -> Tensor:
    """Grids [frame, stream, symbol, bin] -> [frame, stream, bit, element] uint8.

    Where a symbol has fewer bits than the most, the rest are zero.
    """
    data, shape = x[..., data_mask(waveform)], waveform.format.llr_shape
    bits = torch.zeros(len(x), *shape, dtype=torch.uint8)
    for run in waveform.format.runs:
        run.own_bits(bits)[:] = bit_signs(data[..., run.elements], run.constellations) < 0
    return bits


def grid_bits(x: Tensor, waveform: Waveform) -> Tensor:
    """The same as [frame, stream, bit, symbol, bin], with zeros off the data.

    The `bit` axis is empty if the waveform's frames differ in their format.
    """
    most = 0 if waveform.varies_by else waveform.format.llr_shape[1]
    bits = torch.zeros(*x.shape[:2], most, *x.shape[2:], dtype=torch.uint8)
    if most:
        bits[..., data_mask(waveform)] = data_bits(x, waveform)
    return bits
