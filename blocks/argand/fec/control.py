"""The codes of uplink control information (UCI), by TS 38.212 sections 5.3.3 and 6.3.2.

    bits       code
    1, 2       repetition or a simplex code, on the constellation's points of one ring
    3 to 11    a (32, 11) Reed-Muller code
    12 and up  polar, with a CRC

Scrambling belongs to the code here, as that of one or two bits leaves some of its bits out. Bits
and LLRs are [symbol, bit of a symbol], and so are `flips`, the scrambling's.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from argand.errors import ArgandError
from argand.fec.polar import PolarCode, polar_code

MAX_CONTROL_BITS = 1706
# Table 5.3.3.3-1. Each number is a row, whose highest bit is the first message bit's.
_REED_MULLER = np.array([
    0x601, 0x703, 0x497, 0x585, 0x789, 0x65D, 0x557, 0x4CD, 0x6CB, 0x5D3, 0x53B, 0x735, 0x4AF,
    0x6AB, 0x469, 0x67B, 0x772, 0x4E4, 0x6F8, 0x430, 0x511, 0x683, 0x44D, 0x747, 0x7DE, 0x639,
    0x5A6, 0x7AE, 0x574, 0x5FC, 0x7FF, 0x400,
])  # fmt: skip
_LONGEST_SHORT = 11
_SURE_NATS = 2.0  # by which a short field's likeliest value must beat the next
_TRUSTED_NATS = 6.0  # the most that one LLR may count against a polar word


@cache
def _messages(bits: int) -> np.ndarray:
    """[value, bit]: every message of this length."""
    return (np.arange(2**bits)[:, None] >> np.arange(bits)[::-1] & 1).astype(np.uint8)


@cache
def _reed_muller_words(bits: int) -> np.ndarray:
    """[value, coded bit]"""
    values = np.arange(2**bits)[:, None] << _LONGEST_SHORT - bits
    return np.bitwise_count(values & _REED_MULLER) & 1


@dataclass(frozen=True)
class ControlCode:
    """The coding of a field of `bits` into so many QAM `symbols`."""

    bits: int
    symbols: int
    bits_per_symbol: int

    def __post_init__(self) -> None:
        if self.bits > self.symbols * self.bits_per_symbol:
            raise ArgandError(f"{self.bits} bits do not fit in {self.symbols} symbols")
        if self.bits > _LONGEST_SHORT:
            self._polar()

    def encode(self, message: np.ndarray, flips: np.ndarray) -> np.ndarray:
        """Bits [bit] uint8 -> the scrambled bits."""
        if self.bits <= 2:
            return self._repeated(message, flips)
        if self.bits <= _LONGEST_SHORT:
            value = message @ (1 << np.arange(self.bits)[::-1])
            return np.resize(_reed_muller_words(self.bits)[value], flips.shape) ^ flips
        code, blocks = self._polar()
        padded = np.pad(message, (-self.bits % blocks, 0)).reshape(blocks, -1)
        coded = np.concatenate([*map(code.encode, padded)])
        return coded.reshape(flips.shape) ^ flips

    def decode(self, llr: np.ndarray, flips: np.ndarray) -> np.ndarray | None:
        """The message, or None if the LLRs leave it in doubt."""
        if self.bits > _LONGEST_SHORT:
            return self._decode_polar(llr, flips)
        messages = _messages(self.bits)
        if self.bits <= 2:
            costs = np.array([(self._repeated(each, flips) * llr).sum() for each in messages])
        else:
            descrambled = np.where(flips, -llr, llr).ravel()
            folded = np.bincount(np.arange(llr.size) % 32, descrambled, 32)
            costs = np.einsum("vb,b->v", _reed_muller_words(self.bits), folded)
        best, second = np.argpartition(costs, 1)[:2]
        return messages[best] if costs[second] - costs[best] > _SURE_NATS else None

    def _repeated(self, message: np.ndarray, flips: np.ndarray) -> np.ndarray:
        """Only each symbol's two signs carry anything. Its other bits are ones."""
        sent = np.ones(flips.shape, np.uint8)
        if self.bits == 1:
            sent[:, :2] = message[0] ^ flips[:, :1]
        else:
            word = np.array([*message, message[0] ^ message[1]])
            sent[:, :2] = word[np.arange(2 * self.symbols) % 3].reshape(-1, 2) ^ flips[:, :2]
        return sent

    def _polar(self) -> tuple[PolarCode, int]:
        """The code of each block, and how many there are (section 6.3.1.2.1)."""
        coded_bits = self.symbols * self.bits_per_symbol
        blocks = 1 + (self.bits >= 1013 or (self.bits >= 360 and coded_bits >= 1088))
        return polar_code(-(-self.bits // blocks), coded_bits // blocks), blocks

    def _decode_polar(self, llr: np.ndarray, flips: np.ndarray) -> np.ndarray | None:
        code, blocks = self._polar()
        parts = [*map(code.decode, np.where(flips, -llr, llr).reshape(blocks, -1))]
        decoded = [part for part in parts if part is not None]
        if len(decoded) < blocks:
            return None
        message = np.concatenate(decoded)[-self.bits :]
        # Noise passes a short CRC on some path of a list. So the word must also explain the LLRs
        # better than the best of as many random words would.
        agreeing = np.where(self.encode(message, flips), -llr, llr).clip(min=-_TRUSTED_NATS)
        nats = (np.log(2) - np.logaddexp(0, -agreeing)).sum()
        return message if nats > self.bits * np.log(2) + _SURE_NATS else None
