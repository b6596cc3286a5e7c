"""From a payload to the bits on the air: CRCs, segmentation, rate matching and interleaving.

Sections are those of TS 38.212, for redundancy version 0 and an unlimited buffer.
"""

import math
from typing import NamedTuple

import anycrc
import numpy as np

from argand.errors import ArgandError
from argand.fec.ldpc import CORE_ROWS, LIFTING_SIZES, PUNCTURED_COLUMNS, LdpcCode

_CRC16, _CRC24A, _CRC24B = map(anycrc.Model, ("CRC16-XMODEM", "CRC24-LTE-A", "CRC24-LTE-B"))
# TS 38.214 table 5.1.3.2-1
_SMALL_SIZES = [
    *range(24, 193, 8), *range(208, 385, 16), *range(408, 577, 24), 608, 640, 672, 704, 736, 768,
    808, 848, 888, 928, 984, 1032, 1064, 1128, 1160, 1192, 1224, 1256, 1288, 1320, 1352, 1416,
    1480, 1544, 1608, 1672, 1736, 1800, 1864, 1928, 2024, 2088, 2152, 2216, 2280, 2408, 2472,
    2536, 2600, 2664, 2728, 2792, 2856, 2976, 3104, 3240, 3368, 3496, 3624, 3752, 3824,
]  # fmt: skip


def transport_block_bits(wanted_bits: float, rate: float) -> int:
    """The standard size near `wanted_bits`, by TS 38.214 section 5.1.3.2."""
    if wanted_bits <= 3824:
        step = 2 ** max(3, int(math.log2(wanted_bits)) - 6)
        return next(size for size in _SMALL_SIZES if size >= wanted_bits // step * step)
    step = 2 ** (int(math.log2(wanted_bits - 24)) - 5)
    bits = max(3840, step * int((wanted_bits - 24) / step + 0.5)) + 24
    blocks = math.ceil(bits / 3816) if rate <= 0.25 else math.ceil(bits / 8424)
    return 8 * blocks * math.ceil(bits / (8 * blocks)) - 24


def _with_crc(data: bytes, crc: anycrc.CRC) -> bytes:
    return data + crc.calc(data).to_bytes(2 if crc is _CRC16 else 3)


class Decoded(NamedTuple):
    """Payloads, and which of their blocks [payload, block] pass. All must, for one to be right."""

    payloads: list[bytes]
    crc_ok: np.ndarray


class TransportBlock:
    """The coding of one payload of `payload_bits` into `symbols` times `layers` QAM symbols.

    Attributes:
        blocks, block_bits: the number of code blocks, and the bits in each before its filler.
        columns: how much of each word is needed; parity past that is never sent.
        position: [coded bit]; where each comes from in the words, flattened [block, column, z].
    """

    def __init__(
        self, payload_bits: int, rate: float, symbols: int, layers: int, bits_per_symbol: int
    ) -> None:
        self.payload_bytes = payload_bits // 8
        total = payload_bits + 8 * len(_with_crc(b"", self._crc))
        # Sections 6.2.2 and 5.2.2
        small = payload_bits <= 292 or (payload_bits <= 3824 and rate <= 0.67) or rate <= 0.25
        longest = 3840 if small else 8448
        self.blocks = 1 if total <= longest else math.ceil(total / (longest - 24))
        self.block_bits = total // self.blocks + 24 * (self.blocks > 1)
        used_columns = 6 + 2 * (total > 192) + (total > 560) + (total > 640) if small else 22
        z = next(size for size in LIFTING_SIZES if size * used_columns >= self.block_bits)
        self.code = code = LdpcCode(2 if small else 1, z)

        # Section 5.4.2: go round the word, past its filler, then write by rows and read by columns.
        ring = np.r_[
            PUNCTURED_COLUMNS * z : self.block_bits, code.info_columns * z : code.columns * z
        ]
        short, longer = divmod(symbols, self.blocks)
        lengths = [
            (short + (n >= self.blocks - longer)) * layers * bits_per_symbol
            for n in range(self.blocks)
        ]
        if lengths[0] < self.block_bits:
            raise ArgandError(
                f"{payload_bits} bits and their CRC do not fit in {sum(lengths)} coded bits"
            )
        self.columns = max(code.info_columns + CORE_ROWS, int(ring[: lengths[-1]].max()) // z + 1)
        self.position = np.concatenate(
            [
                np.resize(ring, length).reshape(bits_per_symbol, -1).T.ravel()
                + n * self.columns * z
                for n, length in enumerate(lengths)
            ]
        )

    @property
    def _crc(self) -> anycrc.CRC:
        return _CRC24A if 8 * self.payload_bytes > 3824 else _CRC16

    def words(self, payloads: list[bytes]) -> np.ndarray:
        """-> [payload, block, column, z]"""
        size = self.block_bits // 8 - 3
        pieces = [_with_crc(payload, self._crc) for payload in payloads]
        if self.blocks > 1:
            pieces = [
                _with_crc(p[n * size :][:size], _CRC24B) for p in pieces for n in range(self.blocks)
            ]
        packed = np.frombuffer(b"".join(pieces), np.uint8).reshape(len(pieces), -1)
        info = np.unpackbits(packed, 1, count=self.code.info_columns * self.code.z)
        return self.code.encode(info, self.columns).reshape(
            len(payloads), self.blocks, self.columns, -1
        )

    def encode(self, payloads: list[bytes]) -> np.ndarray:
        """-> [payload, coded bit]"""
        return self.words(payloads).reshape(len(payloads), -1)[:, self.position]

    def check(self, posterior: np.ndarray) -> Decoded:
        """From decoded LLRs [payload, block, column, z]."""
        info = posterior.reshape(*posterior.shape[:2], -1)[..., : self.block_bits]
        packed = np.packbits(info < 0, -1)
        # Undecided bits read as zeros, and all zeros pass any of these CRCs.
        decided = [[np.count_nonzero(block) for block in own] for own in info]
        right = np.reshape(decided, info.shape[:2]) > 0.9 * self.block_bits
        if self.blocks > 1:
            right &= [[_CRC24B.calc(block.tobytes()) == 0 for block in own] for own in packed]
            packed = packed[..., :-3]
        wholes = [own.tobytes() for own in packed]
        for own, whole in zip(right, wholes, strict=True):
            if own.all() and self._crc.calc(whole):
                own[:] = False
        return Decoded([whole[: self.payload_bytes] for whole in wholes], right)
