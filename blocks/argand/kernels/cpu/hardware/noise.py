"""The twins of `NoiseSums`, and the sums that they start from."""

import numpy as np

from argand.kernels.cpu.algebra import inner
from argand.kernels.cpu.estimation.impulses import has_hump
from argand.kernels.cpu.estimation.noise import noise_covariance, whitener
from argand.kernels.cpu.hardware.grids import add_multiple, total
from argand.kernels.target import kernel
from argand.kernels.traced import hardware as steps
from argand.kernels.tracing import compile_everywhere
from argand.phy.hardware.fitting import Step
from argand.phy.hardware.noise import MOST_BINS, SHARES, NoiseSums

_scatter, _whiten = map(compile_everywhere, (steps.scatter, steps.whiten))
_SHARES = np.array(SHARES)
_SQUARINGS = 8  # after which a matrix's strongest eigenvalue is good to about 0.1%


@kernel
def whitener_of(covariance: np.ndarray) -> np.ndarray:
    """The twin of `whitener`, on one matrix."""
    root, whiten = np.zeros((2, len(covariance), len(covariance)), np.complex128)
    whitener(covariance.astype(np.complex128), root, whiten)
    return whiten.astype(np.complex64)


@kernel
def noise_sums(now: Step, is_data: np.ndarray, counts: np.ndarray, level: np.ndarray) -> NoiseSums:
    """`counts` is `is_data` summed over the symbols."""
    antennas, _, bins = now.residual.shape
    sums, ones = np.empty((2, antennas, antennas, bins), np.complex64), np.ones(bins, np.complex64)
    _scatter(steps.Scatter(now.residual, now.h, now.visible_var, is_data, sums), sums.shape[1:])
    scatter, lower = np.zeros((2, antennas, antennas), np.complex128)
    for r, q in np.ndindex(scatter.shape):
        scatter[r, q] = inner(ones, sums[0, r, q])
    noise_covariance(scatter, total(counts), level.astype(np.float64), lower)
    mean = np.empty(lower.shape, np.complex64)
    for r, q in np.ndindex(mean.shape):
        mean[r, q] = lower[r, q] if q <= r else lower[q, r].conjugate()
    return NoiseSums(sums[0], sums[1], counts, mean, whitener_of(mean))


@kernel
def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a b^H"""
    out = np.empty_like(a)
    for r, q in np.ndindex(a.shape):
        out[r, q] = inner(b[q], a[r])
    return out


@kernel
def _strongest(matrix: np.ndarray) -> float:
    """The greatest eigenvalue of a covariance."""
    high = unit = matrix.copy()
    for _ in range(_SQUARINGS + 1):
        trace = 1e-30
        for r in range(len(high)):
            trace += high[r, r].real
        unit = np.zeros_like(high)
        add_multiple(high.ravel(), 1 / trace + 0j, unit.ravel())
        high = _product(unit, unit)
    return inner(unit.ravel(), matrix.ravel()).real


@kernel
def _candidates(sums: NoiseSums, usual: np.ndarray, shares: np.ndarray, stride: int) -> tuple:
    """The whiteners and costs of C(f) at these shares, on every so many bins."""
    antennas, _, bins = sums.scatter.shape
    bins = (bins + stride - 1) // stride
    covariances = np.empty((len(shares), antennas, antennas, bins), np.complex64)
    scatter, change = np.empty_like(covariances[0]), np.empty(bins, np.complex64)
    for r, q in np.ndindex(antennas, antennas):
        for n in range(bins):
            scatter[r, q, n] = sums.scatter[r, q, n * stride]
            change[n] = sums.signal[r, q, n * stride] - usual[r, q]
        for c in range(len(shares)):
            covariances[c, r, q] = sums.mean[r, q]
            add_multiple(change, shares[c] + 0j, covariances[c, r, q])
    return whiten_bins(covariances, scatter, sums.counts[::stride].copy())


@kernel
def whiten_bins(covariances: np.ndarray, scatter: np.ndarray, counts: np.ndarray) -> tuple:
    """As `Operations.whiten`."""
    candidates, antennas, _, bins = covariances.shape
    products, out = np.empty((candidates, antennas, bins), np.complex64), np.zeros_like(covariances)
    cost = np.empty((candidates, bins), np.float32)
    _whiten(steps.Whiten(covariances, scatter, counts, products, out, cost), (candidates, 1, bins))
    return out, cost


@kernel
def through_channel(sums: NoiseSums) -> np.ndarray:
    """The whitener of `NoiseSums.through_channel`."""
    bins = len(sums.counts)
    usual, ones = np.empty_like(sums.mean), np.ones(bins, np.complex64)
    for r, q in np.ndindex(usual.shape):
        usual[r, q] = inner(ones, sums.signal[r, q]) / bins
    shares = _SHARES / (_strongest(_product(_product(sums.whiten, usual), sums.whiten)) + 1e-30)
    _, costs = _candidates(sums, usual, shares, 1 + bins // MOST_BINS)
    best = 0
    for c in range(len(shares)):
        best = c if total(costs[c]) < total(costs[best]) else best
    return _candidates(sums, usual, shares[best : best + 1], np.intp(1))[0][0]


@kernel
def may_have_hump(sums: NoiseSums) -> bool:
    """False where `NoiseSums.around_hump` would find none."""
    antennas, _, bins = sums.scatter.shape
    weighed, by_bin = np.zeros(bins, np.complex64), np.empty((2, bins), np.float32)
    for k, r, q in np.ndindex(antennas, antennas, antennas):
        factor = np.complex128(sums.whiten[k, r] * sums.whiten[k, q].conjugate())
        add_multiple(sums.scatter[r, q], factor, weighed)
    for n in range(bins):
        by_bin[0, n] = weighed[n].real / max(sums.counts[n], 1)
    return has_hump(by_bin[0], by_bin[1])


@kernel
def mean_log_gain(whiten: np.ndarray) -> float:
    """The mean log of the diagonal of each bin's whitener."""
    antennas, _, bins = whiten.shape
    result = 0.0
    for r in range(antennas):
        for n in range(bins):
            result += np.log(whiten[r, r, n].real)
    return result / (antennas * bins)
