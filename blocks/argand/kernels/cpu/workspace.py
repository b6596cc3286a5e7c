"""The twin of `FirstTry` with the neural estimator: a frame's grid to its soft bits, in cache."""

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.cpu.algebra import mix_antennas, whitener
from argand.kernels.cpu.detectors import CompiledDetector
from argand.kernels.cpu.estimation.phase import TrackingTables, follow_pilots, tracking_tables
from argand.kernels.cpu.estimation.pilots import (
    PilotTables,
    broad_taps,
    mix_planes,
    pilot_tables,
    whiten_pilots,
)
from argand.kernels.cpu.estimation.posterior import (
    KNOTS,
    PosteriorTables,
    fit_echoes,
    posterior_tables,
)
from argand.kernels.cpu.estimation.response import (
    ResponseTables,
    respond,
    response_tables,
    spread_out,
)
from argand.kernels.cpu.estimation.spectrum import SpectrumTables, predict_spectra, spectrum_tables
from argand.kernels.lanes import WIDTH
from argand.kernels.target import kernel
from argand.kernels.vectors import aligned, padded
from argand.phy.detection import Detection
from argand.phy.estimation.basis import TIME_ORDERS
from argand.phy.estimation.kernel_estimator import KernelEstimator, SpectrumNetwork
from argand.phy.turbo import FirstTry

_MAX_MODES = 128  # larger systems would not fit the cache, and suit PyTorch's solver better


@kernel
def _estimate(y: np.ndarray, tables: tuple) -> tuple:
    """All frames together, so that their problems fill the solver's lanes."""
    pilots, network = PilotTables(*tables[0]), SpectrumTables(*tables[1])
    fit = PosteriorTables(*tables[2])
    (frames, antennas, _, _), (tiles, groups, modes) = y.shape, pilots.gain.shape
    members, streams, delays = fit.grouped.shape[1], len(network.place), len(network.mask)
    z = np.empty((frames, tiles * groups, antennas, 2, modes), np.float32)
    spectra = np.empty((frames, tiles, streams, TIME_ORDERS, delays), np.float32)
    taps = np.empty((groups, antennas, members * 2 * delays), np.float32)
    roots = np.zeros((frames, antennas, antennas), np.complex128)
    scales, levels = np.empty(frames), np.empty((frames, antennas))
    for f in range(frames):
        scales[f] = whiten_pilots(y[f], pilots, z[f], roots[f], levels[f])
        for tile in range(tiles):
            snr = broad_taps(z[f, tile * groups : (tile + 1) * groups], pilots, tile, taps)
            predict_spectra(taps, snr, network, tile, spectra[f, tile])
    echoes = np.zeros((frames * tiles * groups, members, antennas, 2, delays), np.float32)
    variance = np.empty((len(echoes), members * len(KNOTS)), np.float32)
    fit_echoes(
        z.reshape(-1, antennas, 2, modes),
        spectra.reshape(-1, streams, TIME_ORDERS, delays),
        fit,
        echoes,
        variance,
    )
    by_frame = echoes.reshape(frames, -1, antennas, 2, delays)
    return by_frame, variance.reshape(frames, tiles, -1, len(KNOTS)), spectra, roots, scales, levels


@kernel
def _observe(y: np.ndarray, f: int, estimates: tuple, tables: tuple, room: tuple) -> float:
    """Fill the detector's inputs in `room` for frame f, and return its SNR."""
    response, tracking, count = ResponseTables(*tables[0]), TrackingTables(*tables[1]), tables[2]
    echoes, variance, spectra, roots, scales, levels = estimates
    parts, white, errors, grid, out_y, out_h, noise_var = room
    (_, antennas, symbols, bins), root = y.shape, roots[f]
    mix_planes(root, echoes[f], echoes[f])
    rows = echoes[f].reshape(variance.shape[1], -1, 2 * echoes.shape[4])
    signal = respond(rows, variance[f], spectra[f], response, parts, errors)

    covariance, whiten = np.zeros((2, antennas, antennas), np.complex128)
    for r in range(antennas):
        for q in range(r + 1):
            for k in range(q + 1):
                covariance[r, q] += root[r, k] * root[q, k].conjugate()
    phase = np.ones((len(errors), symbols), np.complex128)
    if len(tracking.bins):
        follow_pilots(y[f], scales[f], parts, errors, count, levels[f], tracking, covariance, phase)
    whitener(covariance, root, whiten)
    lower, noise = np.zeros((2, antennas, antennas), np.complex64), 0.0
    for r in range(antennas):
        noise += covariance[r, r].real / antennas
        for q in range(r + 1):
            lower[0, r, q], lower[1, r, q] = (
                whiten[r, q],
                whiten[r, q] * scales[f] * (levels[f, q] > 0),
            )
    mix_antennas(lower[0], parts.reshape(antennas, -1), white.reshape(antennas, -1))
    mix_antennas(lower[1], y[f].reshape(antennas, -1), grid)
    spread_out(grid, bins, white, errors, phase, response, out_y, out_h, noise_var)
    return signal / noise


def _zeros(dtype: type, *shape: int) -> np.ndarray:
    """With a vector to spare at the end."""
    return aligned(np.zeros(np.prod(shape) + WIDTH, dtype))[:-WIDTH].reshape(shape)


class CompiledFirstTry(nn.Module):
    def __init__(self, stage: FirstTry, detector: CompiledDetector) -> None:
        super().__init__()
        fitter, estimator = stage.fitter, stage.fitter.estimator
        assert isinstance(estimator, KernelEstimator) and isinstance(
            estimator.network, SpectrumNetwork
        )
        regression, self.detector = estimator.regression, detector
        self._fitting = (
            tuple(pilot_tables(regression)),
            tuple(spectrum_tables(estimator.network, regression)),
            tuple(posterior_tables(regression)),
        )
        self._observing = (
            tuple(response_tables(fitter, regression)),
            tuple(tracking_tables(fitter, regression)),
            float(regression.noise_samples),
        )
        self._constellations, self._orders = tuple(fitter.constellations), regression.orders
        self._grid, self._elements = tuple(fitter.known.shape[1:]), len(fitter.data_index)
        self._rooms: dict[int, list[tuple[np.ndarray, ...]]] = {}

    @staticmethod
    def fits(stage: FirstTry) -> bool:
        estimator = stage.fitter.estimator
        return (
            type(estimator) is KernelEstimator
            and type(estimator.network) is SpectrumNetwork
            and estimator.regression.gram.shape[-1] <= _MAX_MODES
            and len(stage.fitter.data_index) >= WIDTH
        )

    def forward(self, y: Tensor) -> tuple[Detection, Tensor]:
        if y.ndim != 4 or y.shape[2:] != self._grid:
            raise ValueError(f"grids must be [frame, rx, *{self._grid}], got {tuple(y.shape)}")
        grids, (frames, antennas) = (
            np.ascontiguousarray(y.numpy(force=True), np.complex64),
            y.shape[:2],
        )
        outputs = self.detector.outputs(frames, self._constellations, self._elements)
        estimates, snr = _estimate(grids, self._fitting), np.empty(frames, np.float32)
        # Buffers are used again, and each thread that is in here has its own.
        spare = self._rooms.setdefault(antennas, [])
        try:
            room = spare.pop()
        except IndexError:
            room = self._room(antennas)
        for f in range(frames):
            snr[f] = _observe(grids, f, estimates, self._observing, room)
            self.detector.run(self._constellations, room[-3:], [own[f : f + 1] for own in outputs])
        spare.append(room)
        return Detection(*map(torch.from_numpy, outputs)), torch.from_numpy(
            10 * np.log10(snr + 1e-10)
        )

    def _room(self, antennas: int) -> tuple[np.ndarray, ...]:
        streams, (symbols, bins) = len(self._constellations), self._grid
        row = padded(bins + WIDTH)
        return (
            _zeros(np.complex64, antennas, streams, self._orders, row),
            _zeros(np.complex64, antennas, streams, self._orders, row),
            _zeros(np.float32, streams, TIME_ORDERS, row),
            _zeros(np.complex64, antennas, padded(symbols * bins + WIDTH)),
            _zeros(np.complex64, 1, antennas, self._elements),
            _zeros(np.complex64, 1, antennas, streams, self._elements),
            _zeros(np.float32, 1, self._elements),
        )
