"""The 64-state convolutional code of IEEE 802.11-2020 section 17.3.5.6, and its two decoders.

Each data bit gives two coded bits, A and B, of which puncturing drops some. Six zeros end the
trellis in state 0. A state holds the last six bits, with the newest lowest, so states j and j + 32
both lead to 2j and 2j + 1.

`decode` is Viterbi's algorithm, run from the end. `extrinsic` is the max-log form of Bahl, Cocke,
Jelinek and Raviv's. Both work on integer steps, and their compiled twins match them.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from argand.errors import check_choice
from argand.fec.field_codes import FieldCode

STATES, TAIL_BITS = 64, 6
PUNCTURING = {"1/2": "11", "2/3": "1110", "3/4": "111001", "5/6": "1110011001"}
"""By rate: which of A0 B0 A1 B1 ... are sent."""
_TAPS = np.array([[1, 0, 1, 1, 0, 1, 1], [1, 1, 1, 1, 0, 0, 1]], np.uint8)  # 133 and 171 octal
_REGISTERS = np.arange(2 * STATES)[:, None] >> np.arange(TAIL_BITS + 1) & 1
OUTPUTS = (_TAPS @ _REGISTERS.T % 2).reshape(2, STATES, 2)
"""[(A, B), state, value of the next bit]. Flipping that bit, or the oldest, flips both."""

MOST_STEPS_PER_NAT, USUAL_STEPS, STEP_LIMIT = 8, 48, 255
SIZE_STRIDE = 7
"""LLRs become steps by a scale that gives every seventh a mean size of at most USUAL_STEPS."""
LLR_LIMIT = 1e6
UNREACHED = -8192
"""The starting metric of a state that the encoder cannot be in."""


def _branches(steps: np.ndarray) -> np.ndarray:
    """[bit, (A, B)] -> [bit, state, value of the bit]: twice the log likelihood of each branch."""
    return np.tensordot(steps, 1 - 2 * OUTPUTS, 1)


def _known_state() -> np.ndarray:
    return np.r_[0, np.full(STATES - 1, UNREACHED)]


def _onward(branches: np.ndarray) -> np.ndarray:
    """[bit, state, value of the bit]: the metric of the best path from there to the end."""
    paths, after = np.empty((len(branches), STATES, 2), int), _known_state()
    for n in reversed(range(len(branches))):
        paths[n] = np.tile(after.reshape(-1, 2), (2, 1)) + branches[n]
        after = paths[n].max(1)
    return paths


@dataclass(frozen=True)
class Convolutional(FieldCode):
    """`data_bits` and their tail, at one of the rates in PUNCTURING."""

    data_bits: int
    rate: str = "1/2"

    def __post_init__(self) -> None:
        check_choice("the code rate", self.rate, PUNCTURING)

    @cached_property
    def coded_bits(self) -> int:
        pattern = PUNCTURING[self.rate]
        periods, rest = divmod(2 * (self.data_bits + TAIL_BITS), len(pattern))
        return periods * pattern.count("1") + pattern[:rest].count("1")

    def encode(self, bits: np.ndarray) -> np.ndarray:
        return self.encode_unended(np.r_[bits, np.zeros(TAIL_BITS, np.uint8)])

    def encode_unended(self, bits: np.ndarray) -> np.ndarray:
        """Any number of bits, with no tail added."""
        pairs = np.stack([np.convolve(bits, taps)[: len(bits)] & 1 for taps in _TAPS], 1)
        return pairs[self._is_sent(len(bits))]

    def decode(self, llr: np.ndarray) -> np.ndarray:
        onward = _onward(_branches(self._steps(llr)[0]))
        bits, state = np.empty(self.data_bits, np.uint8), 0
        for n in range(len(bits)):
            bits[n] = bit = onward[n, state].argmax()
            state = (2 * state + bit) % STATES
        return bits

    def extrinsic(self, llr: np.ndarray) -> np.ndarray:
        steps, steps_per_nat = self._steps(llr)
        branches, before, posterior = _branches(steps), _known_state(), np.empty_like(steps)
        for n, onward in enumerate(_onward(branches)):
            paths = before[:, None] + onward
            posterior[n] = [paths[sent == 0].max() - paths[sent == 1].max() for sent in OUTPUTS]
            before = (before[:, None] + branches[n]).reshape(2, STATES).max(0)
        extrinsic = (posterior / 2 - steps)[self._is_sent(len(steps))]
        return (extrinsic / steps_per_nat).astype(np.float32)

    def _is_sent(self, bits: int) -> np.ndarray:
        """[bit, (A, B)] bool"""
        pattern = np.array([*PUNCTURING[self.rate]]) == "1"
        return np.tile(pattern, -(-2 * bits // len(pattern)))[: 2 * bits].reshape(bits, 2)

    def _steps(self, llr: np.ndarray) -> tuple[np.ndarray, float]:
        """[bit, (A, B)], with zeros where nothing was sent; and how many make a nat."""
        llr = np.nan_to_num(llr.astype(np.float32)).clip(-LLR_LIMIT, LLR_LIMIT)
        size = abs(llr[::SIZE_STRIDE]).mean(dtype=float)
        scale = np.float32(USUAL_STEPS / max(size, USUAL_STEPS / MOST_STEPS_PER_NAT))
        is_sent = self._is_sent(self.data_bits + TAIL_BITS)
        steps = np.zeros(is_sent.shape, int)
        steps[is_sent] = np.rint(llr * scale).clip(-STEP_LIMIT, STEP_LIMIT)
        return steps, float(scale)


RATES = {name: Fraction(name) for name in PUNCTURING}
"""As numbers."""
