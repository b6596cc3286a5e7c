"""Pseudo-random sequences for pilots and scrambling."""

import numpy as np

_WARM_UP = 1600


def gold_bits(seed: int, count: int) -> np.ndarray:
    """The length-31 Gold sequence of TS 38.211 section 5.2.1, with c_init = seed: [count] uint8."""
    first, second = np.zeros((2, _WARM_UP + count + 59), np.uint8)
    first[0] = 1
    second[:31] = seed >> np.arange(31) & 1
    # The nearest tap is 28 bits back, so that many bits follow at once.
    for n in range(0, _WARM_UP + count, 28):
        a, b = first[n : n + 31], second[n : n + 31]
        first[n + 31 : n + 59] = a[3:] ^ a[:-3]
        second[n + 31 : n + 59] = b[3:] ^ b[2:-1] ^ b[1:-2] ^ b[:-3]
    return (first ^ second)[_WARM_UP : _WARM_UP + count]
