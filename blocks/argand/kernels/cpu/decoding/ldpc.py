"""The twin of `LdpcDecoder`. One compilation serves every code.

A lane is one of a layer's z checks. Each column is stored twice in a row, so that any rotation of
it is a plain load. A layer writes its columns back in the rotation in which it read them, and into
the other of two buffers, as later lanes still have to read the first.
"""

from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from argand.kernels.byte_lanes import WIDTH, Bytes
from argand.kernels.target import kernel
from argand.phy.decoding.ldpc import KNEES, MESSAGE_LIMIT

_DEGREES = (3, 4, 5, 6, 7, 8, 9, 10, 19)  # of the rows of both base graphs


def _box_plus(a: Bytes, b: Bytes) -> Bytes:
    weak, strong = a.min(b), a.max(b)
    near, far = (
        reduce(Bytes.plus, (x.like(knee).excess_over(x) for knee in KNEES))
        for x in (strong.excess_over(weak), strong.plus(weak))
    )
    return weak.excess_over(near.excess_over(far).plus(1) >> 2)


def _checks(inputs: list[Bytes]) -> list[Bytes]:
    """What WIDTH checks send back to each of their inputs."""
    sizes = [abs(value) for value in inputs]
    weakest = list(accumulate(sizes, Bytes.min))
    first, to_weakest = weakest[-1], reduce(_box_plus, map(Bytes.max, sizes[1:], weakest))
    to_others = _box_plus(first, to_weakest)
    parity = reduce(Bytes.__xor__, inputs)
    signed = [size.min(MESSAGE_LIMIT).negated_where(parity) for size in (to_weakest, to_others)]
    return [
        size.where_equal(first, *signed).negated_where(value)
        for size, value in zip(sizes, inputs, strict=True)
    ]


def _data(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    return [
        context.make_array(kind)(context, builder, value).data
        if isinstance(kind, types.Array)
        else value
        for kind, value in zip(kinds, values, strict=True)
    ]


@intrinsic
def _update_layer(
    _: Any, state: Any, reads: Any, writes: Any, degree: Any, messages_at: Any, z: Any
) -> Any:
    """Run one layer. `reads`, `writes` and `messages_at` are byte offsets into `state`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        state, reads, writes, degree, messages_at, z = _data(
            context, builder, signature.args, values
        )
        number, done = z.type, builder.append_basic_block()
        last_chunk = builder.udiv(builder.sub(z, number(1)), number(WIDTH))
        switch = builder.switch(degree, done)
        for count in _DEGREES:  # unrolled for each, so that a check's inputs stay in registers
            switch.add_case(number(count), case := builder.append_basic_block())
            builder.position_at_end(case)
            sources, targets = (
                [builder.load(builder.gep(table, [number(e)])) for e in range(count)]
                for table in (reads, writes)
            )
            with cgutils.for_range(builder, builder.add(last_chunk, number(1))) as loop:
                # Backwards, so that the second copy covers what the last chunk writes past z.
                lane = builder.mul(builder.sub(last_chunk, loop.index), number(WIDTH))
                base = builder.gep(state, [lane])
                again = builder.gep(base, [z])
                own = builder.gep(
                    state, [builder.add(messages_at, builder.mul(lane, number(count)))]
                )
                slots = [builder.gep(own, [number(e * WIDTH)]) for e in range(count)]
                places = [builder.gep(base, [source]) for source in sources]
                pairs = list(zip(places, slots, strict=True))
                inputs = [Bytes.load(builder, at) - Bytes.load(builder, slot) for at, slot in pairs]
                for (at, slot), new, target in zip(pairs, _checks(inputs), targets, strict=True):
                    before, old = Bytes.load(builder, at), Bytes.load(builder, slot)
                    after = before + (new - old)
                    (old + (after - before)).store(slot)
                    for copy in (base, again):
                        after.store(builder.gep(copy, [target]))
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(state, reads, writes, types.intp, types.intp, types.intp), emit


@intrinsic
def _signs(_: Any, state: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        state, offset = _data(context, builder, signature.args, values)
        return Bytes.load(builder, builder.gep(state, [offset])).sign_bits()

    return types.uint64(state, types.intp), emit


@intrinsic
def _copy(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, to, source, start, count = _data(context, builder, signature.args, values)
        cgutils.raw_memcpy(
            builder, builder.gep(target, [to]), builder.gep(source, [start]), count, 1
        )

    return types.void(target, types.intp, source, types.intp, types.intp), emit


@kernel
def decode(
    llr: np.ndarray, edges: np.ndarray, row_ends: np.ndarray, iterations: int, out: np.ndarray
) -> None:
    """llr, out: [word, column, z] int8. edges: [edge, (column, shift)], cut at row_ends."""
    words, columns, z = llr.shape
    padded = (z + WIDTH - 1) // WIDTH * WIDTH
    buffer, messages_at = 2 * padded, 4 * padded * columns
    room = np.empty(messages_at + padded * row_ends[-1] + WIDTH, np.int8)
    state = room[-np.intp(room.ctypes.data) % WIDTH :]
    home, turn = (
        np.empty(columns, np.intp),
        np.empty(columns, np.intp),
    )  # each column's buffer and rotation
    reads, writes = np.empty(max(_DEGREES), np.intp), np.empty(max(_DEGREES), np.intp)

    def find(column: int, shift: int) -> int:
        ahead = shift - turn[column]
        return home[column] + (ahead + z if ahead < 0 else ahead)

    def all_checks_hold() -> bool:
        first = 0
        for end in row_ends:
            for lane in range(0, z, WIDTH):
                failed = np.uint64(0)
                for e in range(first, end):
                    failed ^= _signs(state, find(edges[e, 0], edges[e, 1]) + lane)
                if failed << np.uint64(max(0, lane + 64 - z)):
                    return False
            first = end
        return True

    for word in range(words):
        for column in range(columns):
            home[column], turn[column] = 2 * column * buffer, 0
            for copy in (0, z):
                _copy(state, home[column] + copy, llr, (word * columns + column) * z, z)
        state[messages_at:] = 0
        for _ in range(iterations):
            first = 0
            for end in row_ends:
                for e in range(first, end):
                    column, shift = edges[e, 0], edges[e, 1]
                    reads[e - first] = find(column, shift)
                    home[column], turn[column] = (4 * column + 1) * buffer - home[column], shift
                    writes[e - first] = home[column]
                _update_layer(state, reads, writes, end - first, messages_at + padded * first, z)
                first = end
            if all_checks_hold():
                break
        for column in range(columns):
            _copy(out, (word * columns + column) * z, state, find(column, 0), z)
