"""The pilot sequences of transform precoding, by TS 38.211 section 5.2.2. They have low peaks."""

import math
from functools import cache
from pathlib import Path

import numpy as np

GROUPS = 30
_TABLED_LENGTHS = (6, 12, 18, 24)


@cache
def _tables() -> dict[int, np.ndarray]:
    phases = np.loadtxt(Path(__file__).with_name("short_sequences.txt"), int)
    tables = np.split(phases, np.cumsum(_TABLED_LENGTHS[:-1]), 1)
    return dict(zip(_TABLED_LENGTHS, tables, strict=True))


def low_papr_sequence(length: int, group: int) -> np.ndarray:
    """[length] complex64 of unit size: the first base sequence of a group."""
    n = np.arange(length)
    if length in _TABLED_LENGTHS:
        half_turns = _tables()[length][group] / 4
    elif length == 30:
        half_turns = -(group + 1) * (n + 1) * (n + 2) / 31
    else:  # Zadoff and Chu's, of the largest prime length below, and extended cyclically
        prime = next(filter(_is_prime, range(length - 1, 1, -1)))
        root = math.floor(prime * (group + 1) / 31 + 0.5)
        half_turns = -root * (n % prime) * (n % prime + 1) / prime
    return np.exp(1j * np.pi * half_turns).astype(np.complex64)


def _is_prime(number: int) -> bool:
    return all(number % factor for factor in range(2, math.isqrt(number) + 1))
