"""The memory that the CPU's turbo loop works in."""

from typing import NamedTuple

import numpy as np

from argand.kernels.lanes import WIDTH
from argand.kernels.traced.equations import DetectorArrays
from argand.kernels.vectors import padded, table, zeros
from argand.phy.estimation.basis import TIME_ORDERS
from argand.phy.estimation.design import PilotDesign
from argand.waveform import FrameLayout


class Arrays(NamedTuple):
    """A layout's tables, and the state of a few frames. Most are float32.

    A `part` is real or imaginary. Rows of bins, elements and delays are padded to whole vectors.
    Signals and channels are whitened, so that the noise has unit power and no correlation.
    """

    # Fixed by the layout. A `basis` is 0 for the pilots' polynomials, and 1 for the even ones.
    in_time: np.ndarray  # [basis, stream, symbol, order]
    orders: np.ndarray  # [basis]; how many of them are used
    to_even: np.ndarray  # [basis, stream, even order, order]
    energy: np.ndarray  # [stream]; `PilotDesign.frame_energy`
    known: np.ndarray  # [symbol, stream, part, bin]
    is_data: np.ndarray  # [symbol, bin]
    element_of: np.ndarray  # these two are as `Site.elements` takes them
    place_of: np.ndarray

    # The fit.
    scale: np.ndarray  # [frame]; it gives y unit power
    level: np.ndarray  # [frame, rx]; each antenna's power then
    root: np.ndarray  # [frame, rx, rx] complex128; the Cholesky factor of the noise covariance
    whiten: np.ndarray  # its inverse
    white: np.ndarray  # [frame, symbol, rx, part, bin]; y
    basis: np.ndarray  # [frame]
    parts: np.ndarray  # [frame, order, stream, rx, part, bin]; the channel
    errors: np.ndarray  # [frame, order, stream, bin]; their variance
    spectra: np.ndarray  # [frame, tile, stream, order, delay]; the network's
    phase: np.ndarray  # [frame, stream, part, symbol]
    trust: np.ndarray  # [frame, bin]; the weight of each bin in a refit

    # From step to step within an iteration.
    sent: np.ndarray  # [frame, symbol, stream, part, bin]; pilots and soft decisions
    sent_var: np.ndarray  # [frame, symbol, stream, bin]
    phase_sums: np.ndarray  # [frame, symbol, stream, stream + 2, lane]; see `Equations.packed`
    doubt: np.ndarray  # [frame, stream, bin]; `sent_var` summed over the symbols
    link_power: np.ndarray  # [frame, stream, bin]; |mean channel|^2 summed over the antennas
    residual: np.ndarray  # as `white`
    detector: DetectorArrays  # its outputs and constants are put in for each batch


def element_row(layout: FrameLayout) -> int:
    """The length of a row of elements."""
    return padded(layout.data_elements) + WIDTH


def layout_tables(layout: FrameLayout, design: PilotDesign) -> dict[str, np.ndarray]:
    """The fields of `Arrays` that a layout fixes."""
    bins = len(layout.subcarriers)
    # The tiles after the first start anywhere, and are written in whole vectors.
    row = padded(bins) + WIDTH * (len(design.tiling.starts) > 1)
    known = zeros(np.float32, layout.symbols, layout.streams, 2, row)
    in_band = layout.known[..., layout.band].swapaxes(0, 1)
    known[:, :, 0, :bins], known[:, :, 1, :bins] = in_band.real, in_band.imag
    is_data = np.zeros((layout.symbols, row), bool)
    is_data[:, :bins] = layout.data[:, layout.band]
    place_of = np.zeros(element_row(layout), np.int32)
    place_of[: layout.data_elements] = np.flatnonzero(is_data)
    even = np.broadcast_to(design.even_in_time, design.in_time.shape)
    return {
        "in_time": table([design.in_time, even]),
        "orders": np.array([design.orders, TIME_ORDERS]),
        "to_even": table(
            [design.to_even, np.broadcast_to(np.eye(TIME_ORDERS), design.to_even.shape)]
        ),
        "energy": table(design.frame_energy),
        "known": known,
        "is_data": table(is_data),
        "element_of": is_data.cumsum(dtype=np.int32).reshape(is_data.shape) - is_data,
        "place_of": place_of,
    }


def allocate(
    tables: dict[str, np.ndarray], design: PilotDesign, frames: int, antennas: int
) -> Arrays:
    """Room for so many frames, but for the detector's prior and outputs."""
    symbols, streams, _, bins = tables["known"].shape
    tiles, delays = len(design.tiling.starts), padded(len(design.tiling.tile.delays))

    def floats(*shape: int) -> np.ndarray:
        return zeros(np.float32, frames, *shape)

    return Arrays(
        **tables,
        scale=floats(),
        level=np.zeros((frames, antennas)),
        root=np.zeros((frames, antennas, antennas), complex),
        whiten=np.zeros((frames, antennas, antennas), complex),
        white=floats(symbols, antennas, 2, bins),
        basis=np.zeros(frames, np.intp),
        parts=floats(TIME_ORDERS, streams, antennas, 2, bins),
        errors=floats(TIME_ORDERS, streams, bins),
        spectra=floats(tiles, streams, TIME_ORDERS, delays),
        phase=floats(streams, 2, padded(symbols)),
        trust=floats(bins),
        sent=floats(symbols, streams, 2, bins),
        sent_var=floats(symbols, streams, bins),
        phase_sums=floats(symbols, streams, streams + 2, WIDTH),
        doubt=floats(streams, bins),
        link_power=floats(streams, bins),
        residual=floats(symbols, antennas, 2, bins),
        detector=DetectorArrays(floats(streams, streams + 2, len(tables["place_of"])), *[None] * 7),
    )
