"""An FFT that other kernels can call, so that a symbol stays in cache from its samples to its bins.

It is Stockham's, in passes of radix 8. Whatever factor is left takes one more pass, which
is a plain matrix product unless that factor is 2 or 4.
"""

from typing import NamedTuple

import numpy as np

from argand.kernels.cpu.algebra import PAIRS
from argand.kernels.target import nonallocating
from argand.kernels.vectors import aligned, load, rotate, splat, store, times, times_j, weave

_RADIX = 8
_LARGEST_REST = 32  # its cost grows as its square


class FftPlan(NamedTuple):
    """The constants for one size of FFT, which is `twiddles.size`."""

    twiddles: np.ndarray  # [output, butterfly] of the first pass; later passes use some of them
    last: np.ndarray  # the DFT matrix of the factor that radix 8 leaves


def _rest(size: int) -> int:
    return size if size % _RADIX else _rest(size // _RADIX)


def fits(size: int) -> bool:
    """Whether `fft` takes this size: a multiple of 64 with little left after its factors of 8."""
    return size % _RADIX**2 == 0 and _rest(size) <= _LARGEST_REST


def plan(size: int) -> FftPlan:
    """The constants for a size that `fits`."""
    rest = _rest(size)
    twiddles = np.exp(-2j * np.pi * (np.outer(range(_RADIX), range(size // _RADIX)) / size))
    last = np.exp(-2j * np.pi * (np.outer(range(rest), range(rest)) / rest))
    return FftPlan(aligned(twiddles.astype(np.complex64)), last.astype(np.complex64))


@nonallocating
def _four(a, b, c, d):  # type: ignore[no-untyped-def]
    rotated = times_j(b - d)
    return (a + c) + (b + d), (a - c) - rotated, (a + c) - (b + d), (a - c) + rotated


@nonallocating
def _eight(x: np.ndarray, n: int, step: int) -> tuple:
    """The DFT of eight vectors."""
    a, b, c, d = _four(
        load(x, n), load(x, n + 2 * step), load(x, n + 4 * step), load(x, n + 6 * step)
    )
    e, f, g, h = _four(
        load(x, n + step), load(x, n + 3 * step), load(x, n + 5 * step), load(x, n + 7 * step)
    )
    f, g, h = (f - times_j(f)) * 0.5**0.5, times_j(g), (h + times_j(h)) * 0.5**0.5
    return a + e, b + f, c - g, d - h, a - e, b - f, c + g, d + h


@nonallocating
def _weave_eight(a, b, c, d, e, f, g, h):  # type: ignore[no-untyped-def]
    """Three of these transpose eight vectors."""
    return weave(a, e) + weave(b, f) + weave(c, g) + weave(d, h)


@nonallocating
def fft(scratch: np.ndarray, fft_plan: FftPlan) -> int:
    """The unscaled DFT of row 0 of scratch [2, size], complex64.

    The passes alternate between the rows and overwrite both. Returns the row that has the result.
    """
    twiddles, last = fft_plan
    x, y = scratch[0], scratch[1]
    row = 1  # that of y
    step = len(x) // _RADIX
    for n in range(0, step, PAIRS):  # lanes are butterflies, whose outputs must end up adjacent
        a, b, c, d, e, f, g, h = _eight(x, n, step)
        woven = _weave_eight(
            a,
            times(b, load(twiddles, 1, n)),
            times(c, load(twiddles, 2, n)),
            times(d, load(twiddles, 3, n)),
            times(e, load(twiddles, 4, n)),
            times(f, load(twiddles, 5, n)),
            times(g, load(twiddles, 6, n)),
            times(h, load(twiddles, 7, n)),
        )
        for k, value in enumerate(_weave_eight(*_weave_eight(*woven))):
            store(value, y, _RADIX * n + k * PAIRS)
    span = _RADIX
    while span * len(last) < len(x):  # lanes are now sub-transforms, which share their twiddles
        x, y, row = y, x, 1 - row
        for first in range(0, step, span):
            for n in range(0, span, PAIRS):
                for k, value in enumerate(_eight(x, first + n, step)):
                    rotation = twiddles[k, first]
                    value = rotate(value, rotation.real, rotation.imag) if k else value
                    store(value, y, _RADIX * first + k * span + n)
        span *= _RADIX
    if len(last) == 1:
        return row
    if len(last) == 2:
        for n in range(0, span, PAIRS):
            p, q = load(y, n), load(y, span + n)
            store(p + q, x, n)
            store(p - q, x, span + n)
        return 1 - row
    if len(last) == 4:
        for n in range(0, span, PAIRS):
            p, q, r, s = load(y, n), load(y, span + n), load(y, 2 * span + n), load(y, 3 * span + n)
            for k, value in enumerate(_four(p, q, r, s)):
                store(value, x, k * span + n)
        return 1 - row
    for k in range(len(last)):
        for n in range(0, span, 2 * PAIRS):
            a = b = c = d = splat(0)
            for m in range(len(last)):
                p, q = load(y, m * span + n), load(y, m * span + n + PAIRS)
                rotation = last[k, m]
                a, b = a + p * rotation.real, b + p * rotation.imag
                c, d = c + q * rotation.real, d + q * rotation.imag
            store(a + times_j(b), x, k * span + n)
            store(c + times_j(d), x, k * span + n + PAIRS)
    return 1 - row
