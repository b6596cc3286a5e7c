"""From a payload to the bits on the air: CRCs, segmentation, rate matching and interleaving.

Sections are those of TS 38.212.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import anycrc
import numpy as np

from argand.errors import ArgandError
from argand.fec.code import Code, Decoded
from argand.fec.ldpc import CORE_ROWS, LIFTING_SIZES, PUNCTURED_COLUMNS, LdpcCode

_CRC16, _CRC24A, BLOCK_CRC = map(anycrc.Model, ("CRC16-XMODEM", "CRC24-LTE-A", "CRC24-LTE-B"))
DECIDED_SHARE = 0.9
"""Of a block's LLRs, this many must not be zero: they read as zero bits, which pass any CRC."""
# Table 5.4.2.1-2: the column of the circular buffer at which each redundancy version starts.
_START_COLUMNS = {1: (0, 17, 33, 56), 2: (0, 13, 25, 43)}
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


def crc_bytes(crc: anycrc.CRC) -> int:
    """The length of the check value."""
    return 2 if crc is _CRC16 else 3


def _with_crc(data: bytes, crc: anycrc.CRC) -> bytes:
    return data + crc.calc(data).to_bytes(crc_bytes(crc))


@dataclass(frozen=True)
class TransportBlock(Code):
    """The coding of one payload into `symbols` times `layers` QAM symbols.

    The payload and its CRC are cut into code blocks, each with a CRC of its own if there are
    several. Each block is padded with filler bits, and LDPC-encoded into a word [column, z].

    Attributes:
        rate: the nominal code rate, which chooses the base graph.
        rv: the redundancy version.
        limit_bits: TBS_LBRM, if the circular buffer is limited.
        least_columns: as many as the payload's earlier transmissions have reached.
    """

    payload_bits: int
    rate: float
    symbols: int
    layers: int
    bits_per_symbol: int
    rv: int = 0
    limit_bits: int | None = None
    least_columns: int = 0

    def check_fit(self) -> None:
        """Refuse a block that this transmission could never deliver alone."""
        if self.sent_bits[0] < self.block_bits:
            raise ArgandError(
                f"{self.payload_bits} bits and their CRC do not fit in {self.coded_bits} coded bits"
            )

    @property
    def payload_bytes(self) -> int:
        return self.payload_bits // 8

    @property
    def coded_bits(self) -> int:
        return self.symbols * self.layers * self.bits_per_symbol

    @property
    def crc(self) -> anycrc.CRC:
        """The CRC over the whole payload (section 6.2.1)."""
        return _CRC24A if self.payload_bits > 3824 else _CRC16

    @cached_property
    def blocks(self) -> int:
        longest = 3840 if self._graph == 2 else 8448
        bits = self._checked_bits
        return 1 if bits <= longest else math.ceil(bits / (longest - 24))

    @cached_property
    def block_bits(self) -> int:
        """The bits of each code block, before its filler."""
        return self._checked_bits // self.blocks + 24 * (self.blocks > 1)

    @cached_property
    def ldpc(self) -> LdpcCode:
        """The code of each block (section 5.2.2)."""
        bits = self._checked_bits
        used = 6 + 2 * (bits > 192) + (bits > 560) + (bits > 640) if self._graph == 2 else 22
        return LdpcCode(self._graph, next(z for z in LIFTING_SIZES if z * used >= self.block_bits))

    @cached_property
    def sent_bits(self) -> np.ndarray:
        """[block]: how many coded bits each has (section 5.4.2.1)."""
        short, longer = divmod(self.symbols, self.blocks)
        symbols = short + (np.arange(self.blocks) >= self.blocks - longer)
        return symbols * self.layers * self.bits_per_symbol

    @property
    def filler(self) -> slice:
        """The bits of a word that pad its block."""
        return slice(self.block_bits, self.ldpc.info_columns * self.ldpc.z)

    @cached_property
    def buffer(self) -> range:
        """The bits of a word that the circular buffer spans (section 5.4.2.1)."""
        first, end = PUNCTURED_COLUMNS * self.ldpc.z, self.ldpc.columns * self.ldpc.z
        if self.limit_bits:
            end = min(end, first + 3 * self.limit_bits // (2 * self.blocks))
        return range(first, end)

    @cached_property
    def ring(self) -> np.ndarray:
        """[run, (begin, end)]: one turn of the circular buffer, from this version's start on.

        The runs are of a word's bits, and leave out the filler.
        """
        z, buffer, filler = self.ldpc.z, self.buffer, self.filler
        whole_bits = (self.ldpc.columns - PUNCTURED_COLUMNS) * z
        start = buffer.start + _START_COLUMNS[self._graph][self.rv] * len(buffer) // whole_bits * z
        runs = []
        for first, last in ((start, buffer.stop), (buffer.start, start)):
            runs += [(first, min(last, filler.start)), (max(first, filler.stop), last)]
        return np.array([(begin, end) for begin, end in runs if begin < end])

    @cached_property
    def columns(self) -> int:
        """How much of each word is needed; parity past that has never been sent."""
        left, reached = int(self.sent_bits[-1]), 0
        for begin, end in self.ring.tolist():
            if left > 0:
                reached = max(reached, min(end, begin + left))
            left -= end - begin
        core = self.ldpc.info_columns + CORE_ROWS
        return max(core, self.least_columns, -(-reached // self.ldpc.z))

    @cached_property
    def position(self) -> np.ndarray:
        """[coded bit]: where each comes from in the words, flattened [block, column, z].

        Section 5.4.2: go round the ring, then write by rows and read by columns.
        """
        ring = np.concatenate([np.arange(*run) for run in self.ring])
        word_bits = self.columns * self.ldpc.z
        return np.concatenate(
            [
                np.resize(ring, length).reshape(self.bits_per_symbol, -1).T.ravel() + n * word_bits
                for n, length in enumerate(self.sent_bits)
            ]
        )

    @property
    def _graph(self) -> int:
        """Section 6.2.2."""
        bits = self.payload_bits
        return 2 if bits <= 292 or (bits <= 3824 and self.rate <= 0.67) or self.rate <= 0.25 else 1

    @property
    def _checked_bits(self) -> int:
        return self.payload_bits + 8 * crc_bytes(self.crc)

    def words(self, payloads: Sequence[bytes]) -> np.ndarray:
        """Payloads -> LDPC words [payload, block, column, z]."""
        size = self.block_bits // 8 - 3
        pieces = [_with_crc(payload, self.crc) for payload in payloads]
        if self.blocks > 1:
            pieces = [
                _with_crc(piece[n * size :][:size], BLOCK_CRC)
                for piece in pieces
                for n in range(self.blocks)
            ]
        packed = np.frombuffer(b"".join(pieces), np.uint8).reshape(len(pieces), -1)
        info = np.unpackbits(packed, 1, count=self.ldpc.info_columns * self.ldpc.z)
        words = self.ldpc.encode(info, self.columns)
        return words.reshape(len(payloads), self.blocks, self.columns, -1)

    def encode(self, payloads: Sequence[bytes]) -> np.ndarray:
        return self.words(payloads).reshape(len(payloads), -1)[:, self.position]

    def decode(self, llr: np.ndarray) -> tuple[Decoded, np.ndarray]:
        import torch  # here, so that a waveform loads without it

        from argand.fec.transport_decoder import TransportDecoder

        decoder = TransportDecoder(self, len(llr))
        every = np.arange(len(llr))
        decoder.decode(every, torch.from_numpy(llr), patient=np.ones(len(llr), bool))
        return decoder.decoded(), decoder.extrinsic(every).numpy()

    def check(self, posterior: np.ndarray) -> Decoded:
        """Decide and check the decoder's LLRs [payload, block, column, z].

        Each turbo iteration is another chance for a wrong block to pass its CRC. Several blocks
        have two CRCs to pass. A lone one must also satisfy the core of its parity checks.
        """
        info = posterior.reshape(*posterior.shape[:2], -1)[..., : self.block_bits]
        packed = np.packbits(info < 0, -1)
        crc_ok = np.count_nonzero(info, axis=-1) > DECIDED_SHARE * self.block_bits
        if self.blocks > 1:
            crc_ok &= [[not BLOCK_CRC.calc(block.tobytes()) for block in row] for row in packed]
            packed = packed[..., :-3]
        wholes = [blocks.tobytes() for blocks in packed]
        for passes, whole in zip(crc_ok, wholes, strict=True):
            if passes.all() and self.crc.calc(whole):
                passes[:] = False
        if self.blocks == 1 and crc_ok.any():
            crc_ok[crc_ok] = self.ldpc.core_holds(posterior[crc_ok] < 0)
        return Decoded([whole[: self.payload_bytes] for whole in wholes], crc_ok)
