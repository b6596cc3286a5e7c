"""The twins of the converter's and the oscillator's fits, which share the FFT windows' samples."""

from typing import NamedTuple

import numpy as np

from argand.kernels.cpu import fft
from argand.kernels.cpu.algebra import convolve, inner, multiply
from argand.kernels.cpu.estimation.phase import WalkTables, smooth, walk_tables
from argand.kernels.cpu.hardware.grids import add_multiple, mix, spread, total, transform
from argand.kernels.cpu.hardware.regression import add_shapes, newton_step, remove_gain, unabsorbed
from argand.kernels.target import kernel
from argand.kernels.traced import hardware as steps
from argand.kernels.tracing import compile_everywhere
from argand.kernels.vectors import table
from argand.phy.hardware.converter import TERMS
from argand.phy.hardware.fitting import HardwareModel, Step
from argand.phy.hardware.oscillator import POINTS
from argand.phy.hardware.regression import Belief

_converter_shapes = compile_everywhere(steps.converter_shapes)
_normal_equations = compile_everywhere(steps.normal_equations, TERMS)


class ReceiverTables(NamedTuple):
    """Those of `WindowTables` and `Oscillator`."""

    ramp: np.ndarray
    starts: np.ndarray  # [symbol]; of the windows, in their own lengths
    lowest_bin: np.ndarray  # [sample]
    transform: fft.FftPlan
    shares: np.ndarray  # [point, sample]
    pooling: np.ndarray  # its transpose, padded
    walk: WalkTables


def receiver_tables(model: HardwareModel) -> ReceiverTables:
    """For an FFT size that `fits`."""
    windows, shares = model.windows, model.oscillator.shares.numpy()
    return ReceiverTables(
        ramp=np.ascontiguousarray(windows.ramp.numpy()),
        starts=windows.times[:, 0].numpy().copy(),
        lowest_bin=windows.lowest_bin.numpy(),
        transform=fft.plan(model.fft_size),
        shares=table(shares),
        pooling=table(shares.T, pad=True),
        walk=walk_tables(len(windows.times) * POINTS),
    )


class Signal(NamedTuple):
    """What reaches the antennas, as far as it is modelled.

    Attributes:
        grid, samples: [rx, symbol, bin or sample].
        back: [symbol, sample]; the factor that demodulates the samples.
        gain: [rx, symbol, bin]; what a unit value weighs.
        information, absorbed: [rx, symbol]; its sum, and how much of that the decisions take up.
    """

    grid: np.ndarray
    samples: np.ndarray
    back: np.ndarray
    gain: np.ndarray
    information: np.ndarray
    absorbed: np.ndarray


@kernel
def demodulating_factors(cfo: float, tables: ReceiverTables) -> np.ndarray:
    """`Signal.back`, for a carrier offset in subcarriers."""
    size = len(tables.lowest_bin)
    within, back = np.empty(size, np.complex64), np.zeros((len(tables.starts), size), np.complex64)
    step, turned = np.exp(-2j * np.pi * cfo / size), size**-0.5 + 0j
    for n in range(size):
        within[n], turned = turned * tables.lowest_bin[n].conjugate(), turned * step
    for t in range(len(back)):
        add_multiple(within, np.exp(-2j * np.pi * cfo * tables.starts[t]), back[t])
    return back


@kernel
def _to_samples(grid: np.ndarray, back: np.ndarray, tables: ReceiverTables) -> np.ndarray:
    samples = np.empty((len(grid), back.shape[0], back.shape[1]), np.complex64)
    transform(grid, tables.ramp, back, tables.transform, True, samples)
    return samples


@kernel
def arriving(now: Step, y: np.ndarray, back: np.ndarray, tables: ReceiverTables) -> Signal:
    """Before either fit has changed the residual."""
    grid, gain, information = y.copy(), np.empty(y.shape, np.float32), np.zeros(y.shape[:2])
    add_multiple(now.residual.ravel(), -1 + 0j, grid.ravel())
    for r, t in np.ndindex(information.shape):
        for n in range(y.shape[2]):
            gain[r, t, n] = now.precision[r, r, n].real
        information[r, t] = total(gain[r, t])
    absorbed = spread(now.weighted_h, now.visible_var)
    return Signal(grid, _to_samples(grid, back, tables), back, gain, information, absorbed)


@kernel
def turn(now: Step, signal: Signal, phase: np.ndarray, tables: ReceiverTables) -> np.ndarray:
    """Take what this phase adds out of the residual, and return it."""
    _, symbols, size = signal.samples.shape
    angles, factors = np.empty((symbols, size), np.float32), np.empty_like(signal.back)
    convolve(angles, phase.reshape(1, symbols, POINTS), tables.shares, 0)
    for t in range(symbols):
        for n in range(size):
            half = np.float32(0.5) * angles[t, n]
            sine = angles[t, n] / (np.float32(1) + half * half)
            factors[t, n] = complex(-half * sine, sine)
        multiply(factors[t], signal.back[t], factors[t])
    turned = np.empty_like(signal.grid)
    transform(signal.samples, factors, tables.ramp, tables.transform, False, turned)
    add_multiple(turned.ravel(), -1 + 0j, now.residual.ravel())
    return turned


@kernel
def fit_converter(
    now: Step,
    signal: Signal,
    level: np.ndarray,
    old: np.ndarray,
    prior: Belief,
    tables: ReceiverTables,
) -> tuple[Belief, float]:
    """As `newton_step`. It also takes what the converter adds out of the residual."""
    (antennas, symbols, bins), size = signal.grid.shape, signal.back.shape[1]
    shapes = np.empty((antennas, TERMS, symbols, bins), np.complex64)
    in_time = np.empty((1, TERMS, symbols, size), np.complex64)
    its_level, doubt = np.empty(1, np.float32), np.empty((1, symbols), np.float32)
    share, signal_var = np.zeros(antennas), spread(now.h, now.visible_var)
    for r in range(antennas):  # one at a time, to stay in the cache
        its_level[0], absorbed = level[r] * bins / size, 0.0
        for t in range(symbols):
            doubt[0, t] = signal_var[r, t] / size + 0.5 * bins / signal.information[r, t]
            absorbed += signal.absorbed[r, t]
        share[r] = unabsorbed(symbols * signal.information[r, 0], absorbed)
        work = steps.Converter(signal.samples[r : r + 1], its_level, doubt, in_time)
        _converter_shapes(work, (1, symbols, size))
        transform(in_time[0], signal.back, tables.ramp, tables.transform, False, shapes[r])
    remove_gain(shapes, signal.grid, signal.grid)
    left, by_bin = now.residual.copy(), np.empty((antennas, TERMS, TERMS + 1, bins), np.complex64)
    add_shapes(shapes, old, -1.0, left)
    equations = steps.NormalEquations(shapes, mix(now.precision, left), signal.gain, by_bin)
    _normal_equations(equations, (antennas, 1, bins))
    new, nats = newton_step(by_bin, share, old, prior)
    add_shapes(shapes, new.mean, -1.0, now.residual)
    return new, nats


@kernel
def fit_phase(now: Step, signal: Signal, phase: np.ndarray, tables: ReceiverTables) -> float:
    """The twin of `Oscillator.fit`, in place. Returns the nats that the phase explains."""
    antennas, symbols, size = signal.samples.shape
    weighted = mix(now.precision, signal.grid)
    matched = _to_samples(mix(now.precision, now.residual), signal.back, tables)
    information, turning = np.zeros(symbols), np.zeros((1, symbols, size), np.float32)
    for t in range(symbols):
        gain = absorbed = 0.0
        for r in range(antennas):
            gain, absorbed = gain + signal.information[r, t], absorbed + signal.absorbed[r, t]
            information[t] += inner(signal.grid[r, t], weighted[r, t]).real
            for n in range(size):
                turning[0, t, n] += (signal.samples[r, t, n].conjugate() * matched[r, t, n]).imag
        information[t] *= unabsorbed(gain, absorbed)
    slope = np.empty((symbols, tables.pooling.shape[1]), np.float32)
    convolve(slope, turning, tables.pooling, 0)
    usual, nats = information.sum() / symbols + 1e-9, 0.0
    measured = np.zeros((1, 2, tables.walk.to_symbols.shape[1]), np.float32)
    for t, k in np.ndindex(phase.shape):
        step = POINTS * slope[t, k] / max(information[t], usual / 2)
        measured[0, 0, t * POINTS + k] = phase[t, k] + step
    smooth(measured[:, :2], POINTS / (2 * usual), tables.walk)
    for t, k in np.ndindex(phase.shape):
        phase[t, k] = measured[0, 0, t * POINTS + k]
        nats += information[t] * phase[t, k] ** 2 / POINTS
    return nats
