"""Pseudo-random sequences for pilots and scrambling."""

from functools import lru_cache

import numpy as np

_WARM_UP = 1600


def gold_bits(seed: int, count: int) -> np.ndarray:
    """The length-31 Gold sequence of TS 38.211 section 5.2.1, with c_init = seed: [count] uint8."""
    length = _WARM_UP + count
    first, second = np.zeros((2, length + 31), np.uint8)
    first[0] = 1
    second[:31] = seed >> np.arange(31) & 1
    known = 31
    while known < length:
        # Squaring a polynomial over GF(2) doubles its lags, so ever longer runs follow at once.
        spread = 1 << (known // 31).bit_length() - 1
        run = min(28 * spread, length - known)
        for bits, taps in ((first, (0, 3)), (second, (0, 1, 2, 3))):
            for tap in taps:
                bits[known : known + run] ^= bits[known - (31 - tap) * spread :][:run]
        known += run
    return (first ^ second)[_WARM_UP:length]


def scrambling_signs(
    seed: int | None, streams: int, bits: int, elements: int, header_symbols: int = 0
) -> np.ndarray:
    """[stream, bit, element] int8: 1 - 2 c, for a Gold sequence c that follows a header.

    The rows may be longer than asked for, so that a user's allocations all share a few tables.
    """
    return _signs(seed, streams, bits, 1 << max(11, elements.bit_length()), header_symbols)


@lru_cache(256)
def _signs(seed: int | None, streams: int, bits: int, elements: int, header: int) -> np.ndarray:
    flips = np.zeros(elements * streams * bits, np.int8)
    if seed is not None:
        flips[header * bits :] = gold_bits(seed, len(flips) - header * bits)
    return np.ascontiguousarray((1 - 2 * flips).reshape(elements, streams, bits).transpose(1, 2, 0))
