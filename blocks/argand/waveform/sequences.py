"""Pseudo-random sequences for pilots and scrambling."""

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
