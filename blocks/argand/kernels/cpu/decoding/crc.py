"""Hard decisions and CRCs, four bytes at a time."""

from functools import cache
from typing import Any

import anycrc
import numpy as np

from argand.fec.transport import crc_bytes
from argand.kernels.byte_lanes import WIDTH
from argand.kernels.cpu.decoding.ldpc import sign_bits
from argand.kernels.target import nonallocating

_REVERSED = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


@cache
def crc_table(crc: anycrc.CRC) -> np.ndarray:
    """[zero bytes, byte]: the CRC of a byte and so many zeros, at the top of 32 bits."""
    table = [[crc.calc(bytes([byte, *[0] * zeros])) for byte in range(256)] for zeros in range(4)]
    return np.array(table, np.uint32) << 32 - 8 * crc_bytes(crc)


@nonallocating
def remainder(data: np.ndarray, table: np.ndarray, start: Any) -> np.intp:
    """Go on from the CRC `start` over these bytes. It is zero after a right check value."""
    value, whole = np.uint64(start), len(data) // 4 * 4
    for n in range(0, whole, 4):
        before, value = value, np.uint64(0)
        for k in range(4):
            byte = np.uint8(before >> np.uint64(24 - 8 * k)) ^ data[np.uintp(n + k)]
            value ^= table[3 - k, byte]
    for n in range(whole, len(data)):
        byte = np.uint8(value >> np.uint64(24)) ^ data[n]
        value = np.uint64(np.uint32(value << np.uint64(8)) ^ table[0, byte])
    return np.intp(value)


@nonallocating
def decide(llr: np.ndarray, out: np.ndarray) -> np.int16:
    """Fill the bytes `out` with the signs of int8 LLRs. Returns how many of those are not zero.

    The LLRs must have a vector to spare.
    """
    for first in range(0, len(out), WIDTH // 8):
        signs = sign_bits(llr, 8 * first)
        for n in range(min(WIDTH // 8, len(out) - first)):
            out[np.uintp(first + n)] = _REVERSED[np.uint8(signs >> np.uint64(8 * n))]
    decided = np.int16(0)  # a block has at most 8448 bits
    for n in range(8 * len(out)):
        decided = np.int16(decided + (llr[n] != 0))
    return decided
