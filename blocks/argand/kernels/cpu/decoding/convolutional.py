"""The twins of `Convolutional.decode` and `extrinsic`.

Steps are put before those of the code, to make whole runs. They say that the encoder rests in state
0 there, which is the same as starting in it.
"""

import numpy as np

from argand.fec.convolutional import (
    LLR_LIMIT,
    MOST_STEPS_PER_NAT,
    PUNCTURING,
    SIZE_STRIDE,
    STATES,
    STEP_LIMIT,
    TAIL_BITS,
    UNREACHED,
    USUAL_STEPS,
)
from argand.kernels.cpu.decoding.trellis import RUN_BITS, choose_paths, keep_metrics, weigh_outputs
from argand.kernels.target import kernel, nonallocating

_REVERSED = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")
_BLOCK_BITS = 512  # whose forward metrics are kept at once, so that they stay in the cache
_AT_REST = 2 * STEP_LIMIT  # a step that no path can afford to contradict


def _sent_places(pattern: str) -> np.ndarray:
    return np.array([*(n for n, mark in enumerate(pattern) if mark == "1"), len(pattern)])


SENT_PLACES = tuple(map(_sent_places, PUNCTURING.values()))
"""For each rate, the places that are sent in one period of its puncturing, and then the period."""
RATE_NUMBERS = {rate: number for number, rate in enumerate(PUNCTURING)}


@nonallocating
def _limited(llr: np.float32) -> np.float32:
    limit = np.float32(LLR_LIMIT)
    return min(max(llr, -limit), limit) if llr == llr else np.float32(0)


@nonallocating
def _depuncture(sent: np.ndarray, places: np.ndarray, steps: np.ndarray) -> None:
    count, period = np.uintp(len(places) - 1), np.uintp(places[-1])
    if count == period:
        for n in range(len(sent)):
            steps[n] = sent[n]
        return
    for k in range(count):
        source, target = sent[k:], steps[places[k] :]
        for n in range(np.uintp(len(sent)) // count):
            target[n * period] = source[n * count]


@kernel
def _steps(llr: np.ndarray, data_bits: int, places: np.ndarray) -> tuple[np.ndarray, int, float]:
    """The steps [bit, (A, B)], the first of them that is the code's, and how many make a nat."""
    size = 0.0
    for n in range(0, len(llr), SIZE_STRIDE):
        size += abs(_limited(llr[n]))
    size /= max(1, -(-len(llr) // SIZE_STRIDE))
    scale = np.float32(USUAL_STEPS / max(size, USUAL_STEPS / MOST_STEPS_PER_NAT))
    sent, period, limit = len(places) - 1, places[-1], np.float32(STEP_LIMIT)
    rounded = np.zeros(len(llr) + sent, np.int16)
    for n in range(len(llr)):
        rounded[n] = np.int32(np.rint(min(max(_limited(llr[n]) * scale, -limit), limit)))
    first = -(data_bits + TAIL_BITS) % RUN_BITS
    count = 2 * (first + data_bits + TAIL_BITS)
    steps = np.zeros(count + period, np.int16)
    steps[: 2 * first] = _AT_REST
    _depuncture(rounded[: len(llr) + sent - 1], places, steps[2 * first :])
    return steps[:count].reshape(-1, 2), first, float(scale)


@kernel
def _known_state() -> np.ndarray:
    metrics = np.full(STATES, UNREACHED, np.int16)
    metrics[0] = 0
    return metrics


@kernel
def _viterbi(llr: np.ndarray, data_bits: int, places: np.ndarray, out: np.ndarray) -> None:
    steps, first, _ = _steps(llr, data_bits, places)
    choices = np.empty(len(steps), np.uint64)
    choose_paths(steps, _known_state(), choices.view(np.uint32))
    one, path = np.uint64(1), np.uint64(0)  # its latest bit is lowest, so the low six are its state
    for n in range(len(out)):  # the tail is zeros, and at most one bit lies past it
        for k in range(8):
            choice = choices[np.uintp(min(first + 8 * n + k, len(choices) - 1))]
            path = path + path + (choice >> (path & np.uint64(STATES - 1)) & one)
        out[n] = _REVERSED[np.uint8(path)]


@kernel
def viterbi(llr: np.ndarray, jobs: np.ndarray, places: tuple) -> tuple[np.ndarray, np.ndarray]:
    """The fields' bytes one after another, and the edges between them.

    Args:
        jobs: [field, (first LLR, end, data bits, rate number)]. It may end before its code does.
        places: SENT_PLACES.
    """
    edges = np.zeros(len(jobs) + 1, np.intp)
    for n in range(len(jobs)):
        edges[n + 1] = edges[n] + -(-jobs[n, 2] // 8)
    data = np.empty(edges[-1], np.uint8)
    for n in range(len(jobs)):
        first, end, data_bits, rate = jobs[n]
        _viterbi(llr[first:end], data_bits, places[rate], data[edges[n] : edges[n + 1]])
    return data, edges


@kernel
def max_log_extrinsic(llr: np.ndarray, data_bits: int, places: np.ndarray) -> np.ndarray:
    """The extrinsic LLRs [coded bit]. Forward metrics are made twice, to bound their memory."""
    steps, first, steps_per_nat = _steps(llr, data_bits, places)
    blocks = -(-len(steps) // _BLOCK_BITS)
    edges, edge = np.empty((blocks, STATES), np.int16), _known_state()
    metrics = np.empty((_BLOCK_BITS, STATES), np.int16)
    for block in range(blocks):
        for state in range(STATES):
            edges[block, state] = edge[state]
        if block < blocks - 1:
            keep_metrics(steps[block * _BLOCK_BITS : (block + 1) * _BLOCK_BITS], edge, metrics)
    best, edge = np.empty((len(steps), 4), np.int16), _known_state()
    for block in range(blocks - 1, -1, -1):
        some = slice(block * _BLOCK_BITS, (block + 1) * _BLOCK_BITS)
        keep_metrics(steps[some], edges[block], metrics)
        weigh_outputs(steps[some], edge, metrics, best[some])
    extrinsic, k, start = np.empty(len(llr), np.float32), 0, 2 * first
    for n in range(len(llr)):
        bit, is_b = (start + places[k]) >> 1, places[k] & 1
        zero, one = max(best[bit, 0], best[bit, 1 + is_b]), max(best[bit, 3], best[bit, 2 - is_b])
        extrinsic[n] = ((zero - one) / 2 - steps[bit, is_b]) / steps_per_nat
        k += 1
        if k == len(places) - 1:
            k, start = 0, start + places[k]
    return extrinsic
