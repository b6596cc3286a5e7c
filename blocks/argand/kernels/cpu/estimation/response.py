"""From one frame's fitted echoes to a detector's inputs: the twin of `ChannelFitter.observe`.

The channel is kept as a few functions of frequency until the last step, so that only the detector's
own inputs are ever as large as the frame.
"""

from typing import NamedTuple

import numpy as np

from argand.kernels.cpu.algebra import PAIRS, as_real, convolve
from argand.kernels.cpu.estimation.posterior import knot_bins
from argand.kernels.lanes import WIDTH
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import across, load, padded, splat, store, table, times_j
from argand.phy.estimation.fitting import ChannelFitter
from argand.phy.estimation.regression import PilotRegression


class ResponseTables(NamedTuple):
    to_shapes: np.ndarray  # [part * delay, part * shape]
    shapes: np.ndarray  # [shape, bin of a tile]
    between: np.ndarray  # [knot, bin of a tile]; linear interpolation
    spans: np.ndarray  # [tile, (first bin in the tile, in the band, count)] that the tile provides
    grouped: np.ndarray  # [group * member, (stream, order)]
    in_time: np.ndarray  # [stream, symbol, order]
    runs: np.ndarray  # [run, (symbol, bin, count, element)] of neighbouring data elements


def response_tables(fitter: ChannelFitter, regression: PilotRegression) -> ResponseTables:
    basis, knots = regression.basis, knot_bins(regression)
    (width, shapes), delays = basis.shapes.shape, basis.echoes.shape[1]
    echoes = np.pad(basis.echoes.numpy().T, [(0, padded(delays) - delays), (0, 0)])
    owner, inside = np.divmod(basis.stitch.numpy(), width)
    _, firsts, counts = np.unique(owner, return_index=True, return_counts=True)
    symbol, position = np.divmod(fitter.data_index.numpy(), len(owner))
    starts = np.flatnonzero(np.r_[True, (np.diff(position) != 1) | (np.diff(symbol) != 0)])
    runs = [symbol[starts], position[starts], np.diff(np.r_[starts, len(symbol)]), starts]
    return ResponseTables(
        to_shapes=table(as_real(echoes, padded(shapes)).reshape(2 * padded(delays), -1)),
        shapes=table(basis.shapes.T, pad=True),
        between=table(
            [np.interp(range(width), knots, own) for own in np.eye(len(knots))], pad=True
        ),
        spans=np.stack([inside[firsts], firsts, counts], 1),
        grouped=np.stack(np.divmod(regression.grouped.flatten().numpy(), regression.orders), -1),
        in_time=table(regression.in_time),
        runs=np.stack(runs, 1),
    )


@kernel
def respond(
    echoes: np.ndarray,
    variance: np.ndarray,
    spectra: np.ndarray,
    own: ResponseTables,
    parts: np.ndarray,
    errors: np.ndarray,
) -> float:
    """Fill the channel's parts [rx, stream, order, bin] and their errors [stream, order, bin].

    Returns the channel's mean power.

    Args:
        echoes: [tile, unknown * rx, part * delay].
        variance: [tile, unknown, knot].
        spectra: [tile, stream, order, delay].
    """
    (antennas, streams, orders, _), (shapes, width), tiles = (
        parts.shape,
        own.shapes.shape,
        len(own.spans),
    )
    coefficients = np.empty((echoes.shape[1], own.to_shapes.shape[1]), np.float32)
    planes = np.empty((2 * echoes.shape[1], width), np.float32)
    spread = np.empty((len(own.grouped), width), np.float32)
    for tile in range(tiles):
        convolve(coefficients, echoes[tile : tile + 1], own.to_shapes, 0)
        convolve(planes, coefficients.reshape(1, len(planes), -1)[:, :, :shapes], own.shapes, 0)
        convolve(spread, variance[tile : tile + 1], own.between, 0)
        inside, first, count = own.spans[tile]
        for u, (s, v) in enumerate(own.grouped):
            source, target = spread[u, inside:], errors[s, v, first:]
            for n in range(count):
                target[n] = source[n]
            for r in range(antennas):
                row, out = 2 * (u * antennas + r), parts[r, s, v, first:]
                re, im = planes[row, inside:], planes[row + 1, inside:]
                for n in range(count):
                    out[n] = complex(re[n], im[n])

    bins, power = own.spans[-1, 1] + own.spans[-1, 2], splat(0)
    for s in range(streams):
        for v in range(orders, errors.shape[1]):  # what the pilots do not show is all error
            unseen = splat(0)
            for tile in range(tiles):
                for n in range(0, spectra.shape[3], WIDTH):
                    unseen += load(spectra, tile, s, v, n)
            for n in range(0, bins, WIDTH):
                store(splat(across(unseen) / tiles), errors, s, v, n)
        for r in range(antennas):
            for v in range(orders):
                for n in range(0, bins, PAIRS):
                    power += load(parts, r, s, v, n) * load(parts, r, s, v, n)
    return across(power) / (antennas * streams * bins)


@nonallocating
def spread_out(
    grid: np.ndarray,
    bins: int,
    parts: np.ndarray,
    errors: np.ndarray,
    phase: np.ndarray,
    own: ResponseTables,
    y: np.ndarray,
    h: np.ndarray,
    noise_var: np.ndarray,
) -> None:
    """Fill a detector's inputs for one frame, from a whitened grid [rx, symbol * bin] and parts.

    A run's last vector reaches past its end, into what is written next. So every input needs a
    vector to spare after each row, and every output after its last.
    """
    (antennas, streams, orders, _), runs, in_time = parts.shape, own.runs, own.in_time
    for r in range(antennas):
        for run in range(len(runs)):
            at, element = runs[run, 0] * bins + runs[run, 1], runs[run, 3]
            for n in range(0, runs[run, 2], PAIRS):
                store(load(grid, r, at + n), y, 0, r, element + n)
        for s in range(streams):
            for run in range(len(runs)):
                t, at, element = runs[run, 0], runs[run, 1], runs[run, 3]
                re, im = splat(phase[s, t].real), splat(phase[s, t].imag)
                for n in range(0, runs[run, 2], PAIRS):
                    value = in_time[s, t, 0] * load(parts, r, s, 0, at + n)
                    for v in range(1, orders):
                        value += in_time[s, t, v] * load(parts, r, s, v, at + n)
                    store(re * value + im * times_j(value), h, 0, r, s, element + n)
    for run in range(len(runs)):
        t, at, element = runs[run, 0], runs[run, 1], runs[run, 3]
        for n in range(0, runs[run, 2], WIDTH):
            value = splat(1)
            for s in range(streams):
                for v in range(errors.shape[1]):
                    value += in_time[s, t, v] * in_time[s, t, v] * load(errors, s, v, at + n)
            store(value, noise_var, 0, element + n)
