"""The twin of `LdpcDecoder`: a block of z threads for each word, whose posteriors it shares."""

from typing import Any

import numpy as np
from numba import cuda

from argand.phy.decoding.ldpc import KNEES, LIMIT, MESSAGE_LIMIT

_LONGEST_WORD = 68 * 384


def decode(llr: Any, edges: Any, row_ends: Any, iterations: int, messages: Any, out: Any) -> None:
    """As `argand.kernels.cpu.decoding.ldpc.decode`. `messages` is room for [word, edge, z] int8."""
    word, check, (_, columns, z) = cuda.blockIdx.x, cuda.threadIdx.x, llr.shape
    posterior = cuda.shared.array(_LONGEST_WORD, np.int8)

    def place(e: int) -> int:
        at = check + edges[e, 1]
        return edges[e, 0] * z + (at - z if at >= z else at)

    def limited(value: int) -> int:
        return min(max(value, -LIMIT - 1), LIMIT)

    def box_plus(a: int, b: int) -> int:
        apart, gap = abs(a - b), 1
        for knee in KNEES:
            gap += max(knee - apart, 0) - max(knee - a - b, 0)
        return max(min(a, b) - (gap >> 2), 0)

    for column in range(columns):
        posterior[column * z + check] = llr[word, column, check]
    for e in range(messages.shape[1]):
        messages[word, e, check] = 0
    cuda.syncthreads()
    for _ in range(iterations):
        first = 0
        for end in row_ends:
            weakest = rest = parity = 0
            for e in range(first, end):
                value = limited(int(posterior[place(e)]) - int(messages[word, e, check]))
                parity, size = parity ^ value, abs(value)
                if e > first:
                    rest = (
                        box_plus(rest, max(weakest, size)) if e > first + 1 else max(weakest, size)
                    )
                weakest = min(weakest, size) if e > first else size
            together = box_plus(weakest, rest)
            for e in range(first, end):
                before, old = int(posterior[place(e)]), int(messages[word, e, check])
                value = limited(before - old)
                size = min(rest if abs(value) == weakest else together, MESSAGE_LIMIT)
                after = limited(before - old + (-size if parity ^ value < 0 else size))
                posterior[place(e)], messages[word, e, check] = after, old + after - before
            first = end
            cuda.syncthreads()
        first = failed = 0
        for end in row_ends:
            parity = 0
            for e in range(first, end):
                parity ^= int(posterior[place(e)])
            first, failed = end, failed | parity
        if not cuda.syncthreads_or(int(failed < 0)):
            break
    for column in range(columns):
        out[word, column, check] = posterior[column * z + check]
