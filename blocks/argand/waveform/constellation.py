"""Square Gray-coded QAM, labelled as in 3GPP TS 38.211 section 5.1."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from argand.errors import check_choice

MODULATIONS = {"qpsk": 2, "qam16": 4, "qam64": 6, "qam256": 8}


@dataclass(frozen=True)
class Constellation:
    """Unit-power QAM with `bits` per symbol. Even bits set I, odd bits Q; bits 0, 1 are signs."""

    bits: int

    @classmethod
    def named(cls, name: str) -> "Constellation":
        check_choice("modulation", name, MODULATIONS)
        return cls(MODULATIONS[name])

    @property
    def levels(self) -> int:
        """Amplitudes per axis."""
        return 1 << self.bits // 2

    @property
    def unit(self) -> float:
        """The amplitudes on each axis are the odd multiples of this."""
        return float((1.5 / (self.levels**2 - 1)) ** 0.5)

    @cached_property
    def points(self) -> np.ndarray:
        """[2 ** bits] complex64, indexed by label with the first bit highest."""
        labels = np.arange(1 << self.bits)[:, None] >> np.arange(self.bits)[::-1] & 1
        signs = (1 - 2 * labels).reshape(len(labels), -1, 2)
        amplitude = signs[:, -1]
        for depth in range(1, self.bits // 2):
            amplitude = signs[:, -1 - depth] * (2**depth - amplitude)
        return (self.unit * amplitude @ [1, 1j]).astype(np.complex64)

    @cached_property
    def axis_signs(self) -> np.ndarray:
        """[level, bit of one axis]: 1 - 2 * bit, for the amplitudes in rising order."""
        folded, signs = np.arange(1 - self.levels, self.levels, 2), []
        for depth in range(1, self.bits // 2 + 1):
            signs.append(np.sign(folded))
            folded = (self.levels >> depth) - abs(folded)
        return np.stack(signs, 1)

    def map(self, bits: np.ndarray) -> np.ndarray:
        """Bits [..., bit] -> symbols [...]."""
        return self.points[bits @ (1 << np.arange(self.bits)[::-1]).astype(np.uint8)]

    def nearest(self, symbols: np.ndarray) -> np.ndarray:
        """Hard decisions, equal to entries of `points`."""
        axes = np.stack([symbols.real, symbols.imag], -1) / self.unit
        odd = np.clip(2 * np.floor(axes.astype(float) / 2) + 1, 1 - self.levels, self.levels - 1)
        return (self.unit * odd @ [1, 1j]).astype(np.complex64)
