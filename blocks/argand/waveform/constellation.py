"""BPSK, and square Gray-coded QAM labelled as in 3GPP TS 38.211 section 5.1."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from argand.errors import check_choice

MODULATIONS = {"bpsk": 1, "qpsk": 2, "qam16": 4, "qam64": 6, "qam256": 8}


def gray_signs(bits: int) -> np.ndarray:
    """[level, bit]: 1 - 2 * bit, for the amplitudes of one axis in rising order."""
    levels = 1 << bits
    folded = np.arange(1 - levels, levels, 2)
    signs = np.empty((levels, bits), int)
    for depth in range(bits):
        signs[:, depth] = np.sign(folded)
        folded = (levels >> depth + 1) - abs(folded)
    return signs


@dataclass(frozen=True)
class Constellation:
    """Unit-power symbols of `bits` bits. Even bits set I, odd bits Q; bits 0 and 1 are the signs.

    An axis of b bits has 2^b amplitudes, two units apart and centred on zero. BPSK's Q has no bit,
    and so is always zero.
    """

    bits: int

    @classmethod
    def named(cls, name: str) -> "Constellation":
        """The constellation called bpsk, qpsk, qam16, qam64 or qam256."""
        check_choice("modulation", name, MODULATIONS)
        return cls(MODULATIONS[name])

    @property
    def axis_bits(self) -> tuple[int, int]:
        """How many bits I and Q carry."""
        return (self.bits + 1) // 2, self.bits // 2

    @property
    def unit(self) -> float:
        """Half the distance between neighbouring amplitudes."""
        return float((3 / sum(4**bits - 1 for bits in self.axis_bits)) ** 0.5)

    @cached_property
    def points(self) -> np.ndarray:
        """[2 ** bits] complex64, indexed by label with the first bit highest."""
        labels = np.arange(1 << self.bits)[:, None] >> np.arange(self.bits)[::-1] & 1
        amplitudes = np.zeros((len(labels), 2))
        for bit in reversed(range(self.bits)):
            axis = bit % 2
            depth = self.axis_bits[axis] - 1 - bit // 2
            amplitudes[:, axis] = (1 - 2 * labels[:, bit]) * (2**depth - amplitudes[:, axis])
        return (self.unit * amplitudes @ [1, 1j]).astype(np.complex64)

    def map(self, bits: np.ndarray) -> np.ndarray:
        """Bits [..., bit] -> symbols [...]."""
        return self.points[bits @ (1 << np.arange(self.bits)[::-1]).astype(np.uint8)]

    def nearest(self, symbols: np.ndarray) -> np.ndarray:
        """Hard decisions, equal to entries of `points`."""
        axes = np.stack([symbols.real, symbols.imag], -1) / self.unit
        largest = 2 ** np.array(self.axis_bits) - 1
        odd = np.clip(2 * np.floor(axes.astype(float) / 2) + 1, -largest, largest)
        return (self.unit * odd @ [1, 1j]).astype(np.complex64)
