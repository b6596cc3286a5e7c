"""The code blocks of all of a frame's users as one table, so that they share their launches."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import anycrc
import numpy as np

from argand.fec import Decoded, TransportBlock
from argand.fec.transport import BLOCK_CRC, crc_bytes
from argand.kernels.cpu.decoding.transport import transport_tables
from argand.kernels.cuda.driver import Gpu
from argand.kernels.cuda.memory import Arena, Constants
from argand.kernels.cuda.slots import Schema, f32, given, i8, i32, order, result, scratch, table
from argand.waveform import UserFormat

_CRC_POWERS = 8448 + 24  # the longest block, and a remainder that is moved past it


class BlockFacts(NamedTuple):
    """One code block: plain integers on the host, and traced ones in a kernel."""

    first_stream: Any
    streams: Any
    bits: Any  # per symbol
    first_symbol: Any  # among the user's
    symbols: Any
    first_sign: Any
    z: Any
    rows: Any  # of checks
    first_row: Any  # in `row_starts`
    word_bits: Any
    ring_begin: Any  # the circular buffer runs from here to `ring_end`, less the filler
    block_bits: Any  # where the filler begins
    parity_begin: Any
    ring_end: Any
    ring_start: Any  # how many of its bits the redundancy version skips
    crc: Any  # the block's own row of `crc_powers`
    payload_crc: Any
    place: Any  # among its payload's blocks
    blocks: Any


class DecoderArrays(Schema):
    """Soft bits in, and payloads and priors out. A `listed` axis holds a list of frames."""

    block_facts = table(i32, "block fact")
    signs = table(i8, "coded_bit")  # the scrambling, in the circular buffer's order
    edges = table(i32, "edge 2")  # (the first bit of its column, its shift)
    row_starts = table(i32, "check_row")  # in `edges`; each code has one more than its rows
    crc_powers = table(
        i32, "crc crc_power"
    )  # x^n times the CRC's own x^width, modulo its generator

    fresh = order(i32, "listed")
    decoded = order(i32, "listed")
    fed_back = order(i32, "listed")
    patient = order(i8, "frame")

    llr = given(f32, "frame stream bit element")
    prior = given(f32, "frame stream bit element")

    resumes = scratch(i8, "frame block")  # it has failed before, and its state is kept
    received = scratch(i8, "frame block word_bit")  # the channel's share of the posterior
    posterior = scratch(i8, "frame block word_bit")
    messages = scratch(i8, "frame block message")
    remainder = scratch(i32, "frame block")  # its share of the payload's CRC

    crc_ok = result(i8, "frame block")
    block_doubt = result(f32, "frame block")
    # By place in `decoded`, and last, so that only the frames in play come down.
    decisions = result(np.uint8, "frame block block_byte")


@cache
def _crc_powers(crc: anycrc.CRC) -> list[int]:
    """The check value of a lone one that n zeros follow."""
    width, generator = 8 * crc_bytes(crc), crc.calc(b"\1")
    powers = [generator]
    while len(powers) < _CRC_POWERS:
        doubled = 2 * powers[-1]
        powers.append(doubled % 2**width ^ generator * (doubled >> width))
    return powers


def _code_of(user: UserFormat) -> TransportBlock:
    assert isinstance(user.code, TransportBlock)
    return user.code


def decoder_constants(gpu: Gpu, schema: type[Schema], users: Sequence[UserFormat]) -> Constants:
    """For users whose codes are all `TransportBlock`s."""
    facts: list[BlockFacts] = []
    signs, edges, row_starts = (list[np.ndarray]() for _ in range(3))
    codes = [*map(_code_of, users)]
    crcs = [*dict.fromkeys([BLOCK_CRC, *(code.crc for code in codes)])]
    for user, code in zip(users, codes, strict=True):
        tables, ldpc = transport_tables(user), code.ldpc
        rows, ends = code.columns - ldpc.info_columns, tables.symbol_ends.tolist()
        facts += [
            BlockFacts(
                tables.first_stream,
                tables.streams,
                tables.bits,
                first_symbol=ends[place],
                symbols=ends[place + 1] - ends[place],
                first_sign=sum(map(len, signs)) + (ends[place] - ends[0]) * tables.bits,
                z=ldpc.z,
                rows=rows,
                first_row=sum(map(len, row_starts)),
                word_bits=code.columns * ldpc.z,
                ring_begin=code.buffer.start,
                block_bits=code.block_bits,
                parity_begin=code.filler.stop,
                ring_end=code.buffer.stop,
                ring_start=sum(end - begin for begin, end in code.ring if begin < code.ring[0, 0]),
                crc=crcs.index(BLOCK_CRC if code.blocks > 1 else code.crc),
                payload_crc=crcs.index(code.crc),
                place=place,
                blocks=code.blocks,
            )
            for place in range(code.blocks)
        ]
        by_block = np.split(1 - 2 * user.flips.view(np.int8), np.cumsum(code.sent_bits)[:-1])
        signs += [block.reshape(-1, tables.bits).T.ravel() for block in by_block]
        row_starts.append(sum(map(len, edges)) + np.r_[0, ldpc.row_ends[:rows]])
        edges.append(ldpc.edges[: ldpc.edge_count(code.columns)] * [ldpc.z, 1])
    joined = {"signs": signs, "edges": edges, "row_starts": row_starts}
    return Constants(
        gpu,
        schema,
        {name: np.concatenate(parts) for name, parts in joined.items()}
        | {"block_facts": facts, "crc_powers": [*map(_crc_powers, crcs)]},
        word_bit=max(code.columns * code.ldpc.z for code in codes),
        message=max(code.ldpc.edge_count(code.columns) * code.ldpc.z for code in codes),
        block_byte=max(code.block_bits // 8 for code in codes),
    )


class UserBlocks:
    """What has come down of one user's code blocks."""

    def __init__(self, user: UserFormat, frames: int, first_block: int) -> None:
        self._code = code = _code_of(user)
        self.blocks = slice(first_block, first_block + code.blocks)
        self.crc_ok = np.zeros((frames, code.blocks), bool)
        self._payloads = [bytes(code.payload_bytes)] * frames

    def update(self, arena: Arena, frames: np.ndarray) -> None:
        """Take in the results of a replay that has decoded these frames."""
        code = self._code
        self.crc_ok[frames] = arena["crc_ok"][frames, self.blocks]
        data = arena["decisions"][:, self.blocks, : code.block_bits // 8 - 3 * (code.blocks > 1)]
        for frame, blocks in zip(frames.tolist(), data, strict=False):
            self._payloads[frame] = blocks.tobytes()[: code.payload_bytes]

    def decoded(self) -> Decoded:
        """Of all frames."""
        return Decoded(self._payloads, self.crc_ok)
