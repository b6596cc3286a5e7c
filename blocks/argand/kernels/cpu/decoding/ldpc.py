"""The twin of `LdpcDecoder`. One compilation serves every code.

A lane is one of a layer's z checks. Each column is stored twice in a row, so that any rotation of
it is a plain load. A layer writes its columns back in the rotation in which it read them, and into
the other of two buffers, as later lanes still have to read the first.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core import cgutils, types
from numba.extending import intrinsic
from torch import Tensor, nn

from argand.fec.ldpc import CORE_ROWS, LdpcCode
from argand.fec.ldpc_decoder import KNEES, MESSAGE_LIMIT, STALLED_256THS, LdpcDecoder
from argand.kernels.byte_lanes import WIDTH, Bytes
from argand.kernels.operands import opaque, rolled_range
from argand.kernels.target import nonallocating
from argand.kernels.vectors import uninitialised, zeros

DEGREES = (3, 4, 5, 6, 7, 8, 9, 10, 11, 14, 15, 19, 20, 21, 22)
"""The kernel is unrolled for checks of these many bits: those of NR's codes and of 802.11's."""


def _box_plus(a: Bytes, b: Bytes) -> Bytes:
    weak, strong = a.min(b), a.max(b)
    apart, twice = strong.wrapping_sub(weak), weak.plus(weak)
    # Each knee's term at `apart`, less its term at strong + weak.
    first, second = (apart.like(knee).excess_over(apart).min(twice) for knee in KNEES)
    return weak.wrapping_sub(first.mean(second) >> 1)


class _Checks:
    """WIDTH checks. They take their inputs one at a time, so that few values are alive at once."""

    def __init__(self, inputs: Iterator[Bytes]) -> None:
        self.parity = next(inputs)  # its sign marks the unsatisfied checks
        self._weakest, chains = abs(self.parity), list[Bytes]()
        for value in inputs:
            size = abs(value)
            other, self._weakest = size.max(self._weakest), size.min(self._weakest)
            chains.append(_box_plus(chains.pop(0), other) if len(chains) == 2 else other)
            self.parity ^= value
        rest = _box_plus(*chains)
        self._to_weakest, self._to_others = (
            size.min(MESSAGE_LIMIT).negated_where(self.parity)
            for size in (rest, _box_plus(self._weakest, rest))
        )

    def reply(self, value: Bytes) -> Bytes:
        """What they send back to one of their inputs."""
        size = abs(value).where_equal(self._weakest, self._to_weakest, self._to_others)
        return size.negated_where(value)


def _data(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    return [
        context.make_array(kind)(context, builder, value).data
        if isinstance(kind, types.Array)
        else value
        for kind, value in zip(kinds, values, strict=True)
    ]


@intrinsic
def _update_layer(
    _: Any, columns: Any, reads: Any, writes: Any, degree: Any, messages: Any, z: Any
) -> Any:
    """Run one layer, and count its unsatisfied checks. `reads` and `writes` index `columns`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        columns, reads, writes, degree, messages, z = _data(
            context, builder, signature.args, values
        )
        number, done = z.type, builder.append_basic_block()
        last_chunk = builder.udiv(builder.sub(z, number(1)), number(WIDTH))
        unsatisfied = cgutils.alloca_once_value(builder, number(0))
        switch = builder.switch(degree, done)
        for count in DEGREES:  # unrolled for each, so that a check's inputs stay in registers
            switch.add_case(number(count), case := builder.append_basic_block())
            builder.position_at_end(case)
            sources, targets = (
                [builder.load(builder.gep(table, [number(e)])) for e in range(count)]
                for table in (reads, writes)
            )
            with rolled_range(builder, builder.add(last_chunk, number(1))) as chunk:
                # Backwards, so that the second copy covers what the last chunk writes past z.
                lane = builder.mul(builder.sub(last_chunk, opaque(builder, chunk)), number(WIDTH))
                base = builder.gep(columns, [lane])
                again = builder.gep(base, [z])
                first_slot = builder.gep(messages, [builder.mul(lane, number(count))])
                slots = [builder.gep(first_slot, [number(e * WIDTH)]) for e in range(count)]
                places = [builder.gep(base, [source]) for source in sources]
                pairs = list(zip(places, slots, strict=True))
                checks = _Checks(
                    Bytes.load(builder, at) - Bytes.load(builder, slot) for at, slot in pairs
                )
                for (at, slot), target in zip(pairs, targets, strict=True):
                    before, old = Bytes.load(builder, at), Bytes.load(builder, slot)
                    after = before + checks.reply(before - old).wrapping_sub(old)
                    old.wrapping_add(after.wrapping_sub(before)).store(slot)
                    for copy in (base, again):
                        after.store(builder.gep(copy, [target]))
                past_z = builder.sub(builder.add(lane, number(64)), z)
                past_z = builder.select(
                    builder.icmp_signed(">", past_z, number(0)), past_z, number(0)
                )
                odd = builder.ctpop(builder.shl(checks.parity.sign_bits(), past_z))
                builder.store(builder.add(builder.load(unsatisfied), odd), unsatisfied)
            builder.branch(done)
        builder.position_at_end(done)
        return builder.load(unsatisfied)

    return types.intp(columns, reads, writes, types.intp, messages, types.intp), emit


@intrinsic
def sign_bits(_: Any, values: Any, offset: Any) -> Any:
    """An integer whose low bits mark the negative ones among WIDTH int8 values."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, offset = _data(context, builder, signature.args, arguments)
        return Bytes.load(builder, builder.gep(values, [offset])).sign_bits()

    return types.uint64(values, types.intp), emit


@intrinsic
def _copy(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, to, source, start, count = _data(context, builder, signature.args, values)
        cgutils.raw_memcpy(
            builder, builder.gep(target, [to]), builder.gep(source, [start]), count, 1
        )

    return types.void(target, types.intp, source, types.intp, types.intp), emit


class LdpcScratch(NamedTuple):
    """A code's tables, and the memory that decoding one word of it works in.

    Attributes:
        columns: flat [column, buffer, twice z].
        home, rotation: [column]; where its present buffer starts, and by how much that is rotated.
        reads, writes: [edge of a row]; offsets into `columns`.
        message_bytes: of one word.
    """

    edges: np.ndarray
    row_ends: np.ndarray
    z: int
    iterations: int
    stalled_256ths: int
    columns: np.ndarray
    home: np.ndarray
    rotation: np.ndarray
    reads: np.ndarray
    writes: np.ndarray
    message_bytes: int


@cache
def _check_degrees(code: LdpcCode) -> None:
    if unknown := {len(row) for row in code.rows} - {*DEGREES}:
        raise ValueError(f"the LDPC kernel has no code for checks of {min(unknown)} bits")


def ldpc_scratch(code: LdpcCode, columns: int, iterations: int) -> LdpcScratch:
    """For words that are cut short at `columns`."""
    row_ends = code.row_ends[: columns - code.info_columns]
    _check_degrees(code)
    padded_z = -(-code.z // WIDTH) * WIDTH
    return LdpcScratch(
        code.edges,
        row_ends,
        code.z,
        iterations,
        STALLED_256THS,
        uninitialised(np.int8, 4 * padded_z * columns + WIDTH),
        np.empty(columns, np.intp),
        np.empty(columns, np.intp),
        np.empty(max(DEGREES), np.intp),
        np.empty(max(DEGREES), np.intp),
        padded_z * int(row_ends[-1]),
    )


@nonallocating
def _find(scratch: LdpcScratch, column: int, shift: int) -> int:
    """Where a column starts when it is rotated by `shift`."""
    ahead = shift - scratch.rotation[column]
    return scratch.home[column] + (ahead + scratch.z if ahead < 0 else ahead)


@nonallocating
def checks_hold(scratch: LdpcScratch, rows: int, spared: int) -> bool:
    """Whether the last word satisfies its first `rows`, but for so many `spared` checks."""
    first, edges, reads = 0, scratch.edges, scratch.reads
    for end in scratch.row_ends[:rows]:
        for e in range(first, end):
            reads[e - first] = _find(scratch, edges[e, 0], edges[e, 1])
        for lane in range(0, scratch.z, WIDTH):
            failed = np.uint64(0)
            for e in range(end - first):
                failed ^= sign_bits(scratch.columns, reads[e] + lane)
            failed <<= np.uint64(max(0, lane + 64 - scratch.z))
            while failed:
                if not spared:
                    return False
                failed, spared = failed & (failed - np.uint64(1)), spared - 1
        first = end
    return True


@nonallocating
def decode_word(
    word: np.ndarray, messages: np.ndarray, patient: bool, scratch: LdpcScratch
) -> None:
    """The twin of `LdpcDecoder.resume`, in place on one flat word and its messages."""
    z, edges, home, rotation = scratch.z, scratch.edges, scratch.home, scratch.rotation
    padded_z = (z + WIDTH - 1) // WIDTH * WIDTH
    buffer = 2 * padded_z
    for column in range(len(home)):
        home[column], rotation[column] = 2 * column * buffer, 0
        for copy in (0, z):
            _copy(scratch.columns, home[column] + copy, word, column * z, z)
    unsatisfied = 2 * z * len(scratch.row_ends)
    for _ in range(scratch.iterations):
        count = 0
        for row in range(len(scratch.row_ends) - 1, -1, -1):
            first, end = scratch.row_ends[row - 1] if row else 0, scratch.row_ends[row]
            for e in range(first, end):
                column, shift = edges[e, 0], edges[e, 1]
                scratch.reads[e - first] = _find(scratch, column, shift)
                home[column], rotation[column] = (4 * column + 1) * buffer - home[column], shift
                scratch.writes[e - first] = home[column]
            layer = messages[padded_z * first :]
            count += _update_layer(
                scratch.columns, scratch.reads, scratch.writes, end - first, layer, z
            )
        if checks_hold(scratch, len(scratch.row_ends) if patient else CORE_ROWS, 0):
            break
        if not patient and 256 * count >= scratch.stalled_256ths * unsatisfied:
            break
        unsatisfied = count
    for column in range(len(home)):
        _copy(word, column * z, scratch.columns, _find(scratch, column, 0), z)


@nonallocating
def _decode_afresh(words: np.ndarray, messages: np.ndarray, scratch: LdpcScratch) -> None:
    for word in words:
        messages[:] = 0
        decode_word(word, messages, np.bool_(True), scratch)


def check_words(llr: Tensor, code: LdpcCode) -> None:
    """Refuse what a kernel would overrun."""
    fits = code.info_columns + CORE_ROWS <= llr.shape[1] <= code.columns and llr.shape[2] == code.z
    if llr.dtype != torch.int8 or not fits:
        raise ValueError(f"{llr.dtype} {llr.shape} does not fit {code}")


class CompiledLdpcDecoder(nn.Module):
    """Stands in for an `LdpcDecoder`'s `forward`."""

    def __init__(self, decoder: LdpcDecoder) -> None:
        super().__init__()
        self.code, self.iterations = decoder.code, decoder.iterations

    def forward(self, llr: Tensor) -> Tensor:
        check_words(llr, self.code)
        words = llr.flatten(1).numpy().copy()
        scratch = ldpc_scratch(self.code, llr.shape[1], self.iterations)
        _decode_afresh(words, zeros(np.int8, scratch.message_bytes), scratch)
        return torch.from_numpy(words).view(llr.shape)
