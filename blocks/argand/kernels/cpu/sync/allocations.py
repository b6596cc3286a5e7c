"""Kernels for one allocation in a slot's grid [rx, symbol, bin]: measuring it, and cutting it out.

On one resource block, symbol and antenna, the n pilots of a layer are z = h + noise, once their
sequence, cover code and mean delay are taken out. The energy of their mean, over what neither it
nor the other cover code explains, is F-distributed if nothing was sent with those pilots. That
holds whatever else is on the air, and at any level.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np

from argand.kernels.cpu.algebra import multiply
from argand.kernels.target import kernel, nonallocating

_BLOCK_BINS = 12
_CHANCE_MARGIN = 1.2  # so that resource blocks which have no pilots count against a grant
_BLOCK_MERIT = 10.0
_CLEAR_RATIO = 4.0  # of a block's signal to its residual, for its channel to be compared
_ONE_CHANNEL = 0.5  # neighbouring blocks that are more alike than this are taken to be one user's


class PilotTables(NamedTuple):
    """Where an allocation's pilots lie in each resource block."""

    symbols: np.ndarray  # [row]
    places: np.ndarray  # [layer, pilot]; their subcarriers
    signs: np.ndarray  # [layer, row, pilot] float32; their cover code
    run: int  # adjacent rows that one cover code spans


@kernel
def measure_pilots(
    grid: np.ndarray, first_bin: int, derotation: np.ndarray, tables: PilotTables, stride: int
) -> tuple[float, float, float, float, float, float, np.ndarray]:
    """Measure every `stride`-th resource block. `derotation` is [row, bin of the allocation].

    Returns:
        The number of means, and the degrees of freedom that each leaves.
        The F ratio.
        The log-likelihood ratio that the blocks have these pilots, less what chance would give.
        Their merit: the same with a limit for each block, and for each pair of neighbours a reward
            if one channel runs through both, or else a penalty.
        Their mean delay, as a share of the FFT.
        [gap]: the correlation coefficient of the means from each run of rows to the next.
    """
    layers, rows, count = tables.signs.shape
    runs, antennas = rows // tables.run, len(grid)
    blocks = -(-derotation.shape[1] // (_BLOCK_BINS * stride))
    z = np.empty((blocks, layers * antennas, runs, count), np.complex64)
    stepped = np.complex64(0)  # pilots two apart have the same sign under either cover code
    for block in range(blocks):
        for link in range(layers * antennas):
            layer, rx = divmod(link, antennas)
            for run in range(runs):
                for n in range(count):
                    k, total = (
                        _BLOCK_BINS * stride * block + tables.places[layer, n],
                        np.complex64(0),
                    )
                    for row in range(run * tables.run, (run + 1) * tables.run):
                        value = grid[rx, tables.symbols[row], first_bin + k] * derotation[row, k]
                        total += value * tables.signs[layer, row, n]
                    z[block, link, run, n] = total
                    if n > 1:
                        stepped += total * z[block, link, run, n - 2].conjugate()
    places = tables.places[0]
    delay = -cmath.phase(stepped) / (2 * math.pi * (places[2] - places[0]))
    ramp = np.exp(2j * math.pi * delay * places)

    turns, means = np.zeros(runs - 1, np.complex128), layers * antennas * runs
    signal, residual, nats, merit = 0.0, 1e-300, 0.0, 0.0
    below, below_signal = np.zeros(layers * antennas, np.complex128), 0.0
    to_next_block = cmath.rect(1.0, 2 * math.pi * delay * _BLOCK_BINS)
    for block in range(blocks):
        its_signal, its_residual, along = 0.0, 1e-300, 0j
        for link in range(layers * antennas):
            last = 0j
            for run in range(runs):
                even, odd, energy = 0j, 0j, 0.0
                for n in range(0, count, 2):
                    one, other = z[block, link, run, n], z[block, link, run, n + 1]
                    even += one * ramp[n]
                    odd += other * ramp[n + 1]
                    energy += _power(one) + _power(other)
                its_signal += _power(even + odd) / count
                its_residual += max(
                    energy - 2 * (_power(even) + _power(odd)) / count, 1e-6 * energy
                )
                if run:
                    turns[run - 1] += (even + odd) * last.conjugate() / count
                last = even + odd
            along += last * below[link].conjugate() * (runs / count)
            below[link] = last
        by_chance = _CHANCE_MARGIN * math.log((count - 1) / (count - 2))
        its_nats = means * (count - 1) * (math.log1p(its_signal / its_residual) - by_chance)
        nats, merit = nats + stride * its_nats, merit + min(its_nats, _BLOCK_MERIT)
        its_signal_if_clear = its_signal * (its_signal > _CLEAR_RATIO * its_residual)
        if its_signal_if_clear and below_signal:
            likeness = 2 * (along * to_next_block).real / (its_signal + below_signal)
            merit += _BLOCK_MERIT * max((likeness - _ONE_CHANNEL) / (1 - _ONE_CHANNEL), -3.0)
        below_signal = its_signal_if_clear
        signal, residual = signal + its_signal, residual + its_residual
    ratio, turns = signal / residual * (count - 2), turns * runs / (signal + 1e-300)
    return float(means * blocks), count - 2.0, ratio, nats, merit, delay, turns


@nonallocating
def _power(value: complex) -> float:
    return float(value.real) ** 2 + float(value.imag) ** 2


@nonallocating
def cut_allocation(
    grid: np.ndarray,
    first_symbol: int,
    first_bin: int,
    symbol_radians: np.ndarray,
    pilot_symbols: np.ndarray,
    derotation: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill out [rx, symbol, bin], with each symbol's turn and the pilots' sequence taken out."""
    antennas, symbols, bins = out.shape
    for rx in range(antennas):
        for t in range(symbols):
            source, target = grid[rx, first_symbol + t, first_bin:], out[rx, t]
            turn = np.complex64(cmath.rect(1.0, -symbol_radians[first_symbol + t]))
            for k in range(bins):
                target[k] = source[k] * turn
        for row, symbol in enumerate(pilot_symbols):
            pilots = out[rx, symbol - first_symbol]
            multiply(pilots, derotation[row], pilots)
