"""Decoding a `FieldCode`: by a kernel where there is one, and else by its own methods."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from argand.fec.convolutional import Convolutional
from argand.fec.field_codes import FieldCode, to_bytes
from argand.fec.ldpc_decoder import CHANNEL_LIMIT, LIMIT, MAX_ITERATIONS, STEPS_PER_NAT
from argand.fec.wifi_ldpc import COLUMNS, WifiLdpc
from argand.kernels.cpu.decoding.convolutional import (
    RATE_NUMBERS,
    SENT_PLACES,
    max_log_extrinsic,
    viterbi,
)
from argand.kernels.cpu.decoding.ldpc import LdpcScratch, decode_word, ldpc_scratch
from argand.kernels.target import kernel, nonallocating


class BitPlaces(NamedTuple):
    """Where the coded bits of an OFDM symbol lie in a detector's flat LLRs, from its first one."""

    offsets: np.ndarray  # [coded bit] uint32
    signs: np.ndarray  # [coded bit] float32


@nonallocating
def collect_bits(llr: np.ndarray, firsts: np.ndarray, places: BitPlaces, out: np.ndarray) -> None:
    """Fill out [symbol, coded bit] from the symbols that start at `firsts` in the flat `llr`."""
    for symbol in range(len(firsts)):
        source, target = llr[firsts[symbol] :], out[symbol]
        for n in range(len(target)):
            target[n] = source[places.offsets[n]] * places.signs[n]


@nonallocating
def spread_bits(bits: np.ndarray, firsts: np.ndarray, places: BitPlaces, llr: np.ndarray) -> None:
    """The reverse of `collect_bits`."""
    for symbol in range(len(firsts)):
        source, target = bits[symbol], llr[firsts[symbol] :]
        for n in range(len(source)):
            target[places.offsets[n]] = source[n] * places.signs[n]


@nonallocating
def _add_steps(llr: np.ndarray, word: np.ndarray) -> None:
    limit = np.float32(CHANNEL_LIMIT)
    for n in range(len(llr)):
        value = llr[n] * np.float32(STEPS_PER_NAT) if llr[n] == llr[n] else np.float32(0)
        word[n] += np.int32(np.rint(min(max(value, -limit), limit)))


@kernel
def _decode_words(
    llr: np.ndarray, sizes: np.ndarray, scratch: LdpcScratch, bits: np.ndarray, gained: np.ndarray
) -> None:
    """Fill the data `bits`, and the extrinsic LLRs `gained` unless that is empty."""
    length = COLUMNS * scratch.z
    parity_bits = len(scratch.row_ends) * scratch.z
    summed, messages = np.empty(length, np.int32), np.empty(scratch.message_bytes, np.int8)
    channel, posterior = np.empty((2, length), np.int8)
    read = written = 0
    for word in range(len(sizes)):
        data, sent = sizes[word, 0], sizes[word, 1]
        whole = data + parity_bits
        summed[:] = 0
        for first in range(0, sent, whole):
            copy = llr[read + first : read + min(first + whole, sent)]
            _add_steps(copy[:data], summed)
            _add_steps(copy[data:], summed[length - parity_bits :])
        for n in range(length):
            channel[n] = min(max(summed[n], -CHANNEL_LIMIT), CHANNEL_LIMIT)
        channel[data : length - parity_bits] = LIMIT
        for n in range(length):
            posterior[n] = channel[n]
        messages[:] = 0
        decode_word(posterior, messages, np.bool_(True), scratch)
        decided = bits[written:]
        for n in range(data):
            decided[n] = posterior[n] < 0
        for n in range(sent if len(gained) else 0):
            place = n % whole + (length - whole) * (n % whole >= data)
            gained[read + n] = (posterior[place] - channel[place]) / STEPS_PER_NAT
        read, written = read + sent, written + data


def _ldpc(code: WifiLdpc, llr: np.ndarray, gained: np.ndarray) -> np.ndarray:
    bits = np.empty(code.data_bits, np.uint8)
    _decode_words(llr, code.sizes, ldpc_scratch(code.matrix, COLUMNS, MAX_ITERATIONS), bits, gained)
    return bits


def _whole(code: FieldCode, llr: np.ndarray) -> np.ndarray:
    """As many as the code has. Bits that did not come are unknown."""
    whole = np.zeros(code.coded_bits, np.float32)
    whole[: len(llr)] = llr[: len(whole)]
    return whole


def decode_fields(codes: Sequence[FieldCode], llr: np.ndarray, edges: Sequence[int]) -> list[bytes]:
    """As `decode` and then `to_bytes`, for fields that lie between `edges` of flat LLRs."""
    llr, spans = np.ascontiguousarray(llr, np.float32), [*zip(codes, pairwise(edges), strict=True)]
    jobs = [
        (first, min(end, first + code.coded_bits), code.data_bits, RATE_NUMBERS[code.rate])
        for code, (first, end) in spans
        if type(code) is Convolutional
    ]
    if not jobs or len(jobs) < len(codes):
        return [_decode(code, _whole(code, llr[first:end])) for code, (first, end) in spans]
    data, ends = viterbi(llr, np.array(jobs), SENT_PLACES)
    joined = data.tobytes()
    return [joined[first:end] for first, end in pairwise(ends.tolist())]


def decode_alike(code: FieldCode, llr: np.ndarray) -> list[bytes]:
    """The same for LLRs [field, coded bit] under one code."""
    return decode_fields([code] * len(llr), llr.ravel(), range(0, llr.size + 1, llr.shape[1]))


def _decode(code: FieldCode, llr: np.ndarray) -> bytes:
    if type(code) is Convolutional:
        return decode_alike(code, llr[None])[0]
    return to_bytes(_ldpc(code, llr, llr[:0]) if type(code) is WifiLdpc else code.decode(llr))


def field_extrinsic(code: FieldCode, llr: np.ndarray) -> np.ndarray:
    """As `code.extrinsic`, for LLRs that may go on past the code's."""
    llr = _whole(code, llr)
    if type(code) is Convolutional:
        return max_log_extrinsic(llr, code.data_bits, SENT_PLACES[RATE_NUMBERS[code.rate]])
    if type(code) is WifiLdpc:
        _ldpc(code, llr, gained := np.empty_like(llr))
        return gained
    return code.extrinsic(llr)
