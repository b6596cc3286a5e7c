"""The twin of `ChannelFitter.forward` with the neural estimator: the fit to the pilots."""

import numpy as np

from argand.kernels.cpu.algebra import convolve
from argand.kernels.cpu.arrays import Arrays
from argand.kernels.cpu.estimation.noise import update_noise, whiten_grid
from argand.kernels.cpu.estimation.phase import PhaseTables, follow_pilots
from argand.kernels.cpu.estimation.pilots import PilotTables, broad_taps, whiten_pilots
from argand.kernels.cpu.estimation.posterior import PosteriorTables, fit_echoes
from argand.kernels.cpu.estimation.response import ResponseTables, respond
from argand.kernels.cpu.estimation.spectrum import SpectrumWeights, predict_spectra
from argand.kernels.lanes import WIDTH
from argand.kernels.pilot_maps import KNOTS
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import across, load, splat, store


@nonallocating
def _unseen_errors(spectra: np.ndarray, orders: int, errors: np.ndarray) -> None:
    """What the pilots do not show is all error."""
    tiles, streams, all_orders, delays = spectra.shape
    for s in range(streams):
        for v in range(orders, all_orders):
            unseen = splat(0)
            for tile in range(tiles):
                for n in range(0, delays, WIDTH):
                    unseen += load(spectra, tile, s, v, n)
            for n in range(0, errors.shape[2], WIDTH):
                store(splat(across(unseen) / tiles), errors, v, s, n)


@kernel
def fit_pilots(
    y: np.ndarray,
    work: Arrays,
    pilots: PilotTables,
    network: SpectrumWeights,
    posterior: PosteriorTables,
    response: ResponseTables,
) -> None:
    """Start the fit of grids y [frame, rx, symbol, bin]: their noise, spectra and channel.

    All frames are solved together, so that their problems fill the solver's lanes.
    """
    frames, antennas, _, _ = y.shape
    tiles, groups, modes = pilots.gain.shape
    _, _, streams, all_orders, delays = work.spectra.shape
    orders, bins = work.orders[0], work.errors.shape[3]
    z = np.empty((frames, tiles * groups, antennas, 2, modes), np.float32)
    taps = np.empty((streams, antennas, 2, orders, delays), np.float32)
    for f in range(frames):
        work.scale[f] = whiten_pilots(
            y[f], pilots, z[f], work.root[f], work.whiten[f], work.level[f]
        )
        for tile in range(tiles):
            snr = broad_taps(z[f, tile * groups : (tile + 1) * groups], pilots, tile, taps)
            energy, spectra = pilots.order_energy[tile], work.spectra[f, tile]
            predict_spectra(taps, snr, energy, pilots.delay_mask, network, spectra)

    echoes = np.zeros((frames * tiles, orders, streams, antennas, 2, delays), np.float32)
    variance = np.empty((frames * tiles, orders, streams, len(KNOTS)), np.float32)
    all_spectra = work.spectra.reshape(-1, streams, all_orders, delays)
    fit_echoes(z.reshape(-1, antennas, 2, modes), all_spectra, posterior, echoes, variance)

    links = orders * streams * antennas
    coefficients = np.empty((tiles * links, response.to_shapes.shape[1]), np.float32)
    for f in range(frames):
        convolve(coefficients, echoes.reshape(frames, 1, -1, 2 * delays)[f], response.to_shapes, 0)
        parts, errors = work.parts[f, :orders], work.errors[f, :orders]
        by_tile = coefficients.reshape(tiles, 2 * links, -1)
        respond(by_tile, response.shapes, response.spans, parts.reshape(-1, bins))
        by_tile = variance.reshape(frames, tiles, -1, len(KNOTS))[f]
        respond(by_tile, response.between, response.spans, errors.reshape(-1, bins))
        _unseen_errors(work.spectra[f], orders, work.errors[f])


@kernel
def _copy_frame(array: np.ndarray, source: int, target: int, rows: int) -> None:
    """The first rows of one frame."""
    flat, size = array.ravel(), array.size // len(array)
    old, new = flat[source * size :], flat[target * size :]
    for n in range(size // array.shape[1] * rows):
        new[n] = old[n]


@kernel
def share_fits(is_first: np.ndarray, work: Arrays) -> None:
    """Spread the first few fits over these frames. Each one that `is_first` takes the next fit."""
    source, antennas = is_first.sum() - 1, work.level.shape[1]
    for f in range(len(is_first) - 1, 0, -1):
        if source < f:
            work.scale[f] = work.scale[source]
            _copy_frame(work.level, source, f, antennas)
            _copy_frame(work.root, source, f, antennas)
            _copy_frame(work.whiten, source, f, antennas)
            _copy_frame(work.parts, source, f, work.orders[0])
            _copy_frame(work.errors, source, f, work.errors.shape[1])
            _copy_frame(work.spectra, source, f, work.spectra.shape[1])
        source -= is_first[f]


@kernel
def finish_fit(y: np.ndarray, work: Arrays, tracking: PhaseTables, noise_samples: float) -> None:
    """Track the phase on any pilots among the data, whose misfit joins the noise; and whiten y."""
    frames, antennas, _, bins = y.shape
    for f in range(frames):
        work.basis[f] = 0
        work.trust[f, :bins] = 1
        work.phase[f, :, 0] = 1
        work.phase[f, :, 1] = 0
        if len(tracking.bins):
            scatter = np.zeros((antennas, antennas), np.complex128)
            for r in range(antennas):
                scatter[r, r] = noise_samples
            count = noise_samples + follow_pilots(y[f], f, work, tracking, scatter)
            update_noise(f, work, scatter, count)
        whiten_grid(y[f], f, work)
