"""The twin of `LdpcDecoder`: a block of z threads for each word, whose posteriors it shares."""

from typing import Any

import numpy as np
from numba import cuda

from argand.fec.ldpc import CORE_ROWS
from argand.fec.ldpc_decoder import KNEES, LIMIT, MESSAGE_LIMIT, STALLED_256THS

_LONGEST_WORD = 68 * 384


def decode(
    words: Any, messages: Any, patient: Any, edges: Any, row_ends: Any, iterations: int
) -> None:
    """As `LdpcDecoder.resume`, but in place."""
    word, check = cuda.blockIdx.x, cuda.threadIdx.x
    _, columns, z = words.shape
    counts = cuda.shared.array(2, np.int32)  # of unsatisfied checks, in this iteration and the last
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
        posterior[column * z + check] = words[word, column, check]
    if check == 0:
        counts[0], counts[1] = 0, 2 * z * len(row_ends)
    cuda.syncthreads()
    for _ in range(iterations):
        unsatisfied = 0
        for row in range(len(row_ends) - 1, -1, -1):
            first, end = row_ends[row - 1] if row else 0, row_ends[row]
            weakest = rest = waiting = parity = 0
            for e in range(first, end):
                value = limited(int(posterior[place(e)]) - int(messages[word, e, check]))
                parity, size = parity ^ value, abs(value)
                if e > first:  # the two chains take turns
                    other = max(weakest, size)
                    rest, waiting = waiting, box_plus(rest, other) if e > first + 2 else other
                weakest = min(weakest, size) if e > first else size
            unsatisfied += int(parity < 0)
            rest = box_plus(rest, waiting)
            together = box_plus(weakest, rest)
            for e in range(first, end):
                before, old = int(posterior[place(e)]), int(messages[word, e, check])
                value = limited(before - old)
                size = min(rest if abs(value) == weakest else together, MESSAGE_LIMIT)
                after = limited(before - old + (-size if parity ^ value < 0 else size))
                posterior[place(e)], messages[word, e, check] = after, old + after - before
            cuda.syncthreads()
        cuda.atomic.add(counts, 0, unsatisfied)
        first = failed = 0
        for row in range(len(row_ends) if patient[word] else CORE_ROWS):
            end, parity = row_ends[row], 0
            for e in range(first, end):
                parity ^= int(posterior[place(e)])
            first, failed = end, failed | parity
        if not cuda.syncthreads_or(int(failed < 0)):
            break
        moving = 256 * int(counts[0]) < STALLED_256THS * int(counts[1])
        cuda.syncthreads()
        if not (moving or patient[word]):
            break
        if check == 0:
            counts[0], counts[1] = 0, counts[0]
    for column in range(columns):
        words[word, column, check] = posterior[column * z + check]
