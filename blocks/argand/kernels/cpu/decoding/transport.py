"""The twin of `TorchUserDecoder` for transport blocks: rate dematching, LDPC and CRCs.

The interleaver writes a block's bits by rows and reads them by columns. So in the ring's order come
the first bits of all its symbols, then the second bits, and so on: just as a detector lays them
out.
"""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from argand.fec import Decoded, TransportBlock
from argand.fec.ldpc import CORE_ROWS, LIFTS_PER_SPARED_CHECK
from argand.fec.ldpc_decoder import CHANNEL_LIMIT, LIMIT, MAX_ITERATIONS, STEPS_PER_NAT
from argand.fec.transport import BLOCK_CRC, DECIDED_SHARE
from argand.fec.transport_decoder import kept_steps
from argand.kernels.cpu.decoding.crc import crc_table, decide, remainder
from argand.kernels.cpu.decoding.ldpc import LdpcScratch, checks_hold, decode_word, ldpc_scratch
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import uninitialised
from argand.phy.decoding import CERTAIN_NATS
from argand.waveform import UserFormat
from argand.waveform.sequences import scrambling_signs

_CERTAIN_STEPS = CERTAIN_NATS * STEPS_PER_NAT
_NO_EARLIER = np.zeros((0, 0, 0), np.int8)


class TransportTables(NamedTuple):
    """Where one user's coded bits lie."""

    first_stream: int
    streams: int
    bits: int  # per symbol
    symbol_ends: np.ndarray  # [block + 1]; where the user's header and then each block end
    most_sent: int  # coded bits of a block
    signs: np.ndarray  # [stream, bit, element] int8; the scrambling
    ring: np.ndarray  # `TransportBlock.ring`
    filler_begin: int
    filler_end: int
    block_crc: np.ndarray
    payload_crc: np.ndarray


class _State(NamedTuple):
    """Each but the last is [frame, block, ...]."""

    resumes: np.ndarray  # it has failed before, and its messages are kept
    crc_ok: np.ndarray
    received: np.ndarray  # the channel's share of the posterior
    posterior: np.ndarray
    messages: np.ndarray
    decisions: np.ndarray  # bytes
    earlier: np.ndarray  # from other transmissions; empty if there were none
    first_messages: np.ndarray


@lru_cache(256)
def transport_tables(user: UserFormat) -> TransportTables:
    """What dematching and the CRCs need of a user whose code is a `TransportBlock`."""
    code, bits = user.code, user.constellation.bits
    assert isinstance(code, TransportBlock)
    streams, header = len(user.streams), user.header_symbols
    ends = [*accumulate((code.sent_bits // bits).tolist(), initial=header)]
    return TransportTables(
        first_stream=user.streams.start,
        streams=streams,
        bits=bits,
        symbol_ends=np.array(ends),
        most_sent=int(code.sent_bits[-1]),
        signs=scrambling_signs(user.scrambling_seed, streams, bits, ends[-1] // streams, header),
        ring=code.ring,
        filler_begin=code.filler.start,
        filler_end=code.filler.stop,
        block_crc=crc_table(BLOCK_CRC),
        payload_crc=crc_table(code.crc),
    )


@nonallocating
def _row(tables: TransportTables, block: int, stream: int) -> tuple[int, int, int]:
    """A block's symbols on one of the user's streams: their elements, and the first's place."""
    begin, end = tables.symbol_ends[block], tables.symbol_ends[block + 1]
    first = (begin - stream + tables.streams - 1) // tables.streams
    last = (end - stream + tables.streams - 1) // tables.streams
    return first, last, first * tables.streams + stream - begin


@nonallocating
def _sent_bits(tables: TransportTables, block: int) -> int:
    return (tables.symbol_ends[block + 1] - tables.symbol_ends[block]) * tables.bits


@nonallocating
def _quantise(llr: np.ndarray, signs: np.ndarray, out: np.ndarray) -> None:
    limit = np.float32(CHANNEL_LIMIT)
    for n in range(len(llr)):
        value = llr[n] * np.float32(STEPS_PER_NAT)
        value = value if value == value else np.float32(0)
        out[n] = np.int32(np.rint(min(max(value, -limit), limit))) * signs[n]


@nonallocating
def _dematch(
    llr: np.ndarray, tables: TransportTables, block: int, spare: np.ndarray, word: np.ndarray
) -> None:
    """Add each bit's copies in one frame's LLRs to an int16 word. `spare` is int8 [2, n]."""
    sent_bits, sent, streams = _sent_bits(tables, block), spare[0], tables.streams
    symbols = sent_bits // tables.bits
    for stream in range(streams):
        first, last, place = _row(tables, block, stream)
        for bit in range(tables.bits):
            source = llr[tables.first_stream + stream, bit, first:last]
            target = sent[bit * symbols + place :]
            signs = tables.signs[stream, bit, first:last]
            _quantise(source, signs, target if streams == 1 else spare[1])
            for n in range(np.uintp(len(source) if streams > 1 else 0)):
                target[n * np.uintp(streams)] = spare[1, n]
    done = 0
    while done < sent_bits:
        for run in range(len(tables.ring)):
            count = min(tables.ring[run, 1] - tables.ring[run, 0], sent_bits - done)
            target, source = word[tables.ring[run, 0] :], sent[done:]
            for n in range(count):
                target[n] += source[n]
            done += count


@nonallocating
def _clamp(value: int, low: int, high: int) -> np.int16:
    return np.int16(min(max(np.int16(value), np.int16(low)), np.int16(high)))


@nonallocating
def _take_up(word: np.ndarray, received: np.ndarray, posterior: np.ndarray) -> None:
    """Put the channel's new share into a posterior, as far as that has room."""
    for n in range(len(word)):
        fresh = _clamp(word[n], -CHANNEL_LIMIT, CHANNEL_LIMIT)
        after = _clamp(posterior[n] + fresh - received[n], -LIMIT - 1, LIMIT)
        received[n] += after - posterior[n]
        posterior[n] = after


@nonallocating
def _check_payload(tables: TransportTables, decisions: np.ndarray, crc_ok: np.ndarray) -> None:
    """If all blocks pass but the whole does not, nobody knows which is wrong."""
    value = np.intp(0)
    for block in range(len(decisions)):
        if not crc_ok[block]:
            return
        value = remainder(decisions[block, :-3], tables.payload_crc, value)
    if value:
        crc_ok[:] = False


@kernel
def _decode(
    frames: np.ndarray,
    llr: np.ndarray,
    patient: np.ndarray,
    tables: TransportTables,
    state: _State,
    scratch: LdpcScratch,
) -> None:
    _, blocks, length = state.posterior.shape
    word = np.empty(length, np.int16)
    spare = np.empty((2, tables.most_sent), np.int8)
    filler = slice(tables.filler_begin, tables.filler_end)
    for place, f in enumerate(frames):
        tried = False
        for block in range(blocks):
            if state.crc_ok[f, block]:
                continue
            received, posterior = state.received[f, block], state.posterior[f, block]
            resumes, decisions = state.resumes[f, block], state.decisions[f, block]
            # Most blocks pass at once, so a first try keeps its messages where the cache has them.
            messages = state.messages[f, block] if resumes else state.first_messages
            if not resumes:
                received[:] = 0
                posterior[:] = 0
                messages[:] = 0
                received[filler] = LIMIT
                posterior[filler] = LIMIT
            word[:] = 0
            for n in range(state.earlier.shape[2]):
                word[n] = state.earlier[f, block, n]
            _dematch(llr[f], tables, block, spare, word)
            for run in (slice(0, filler.start), slice(filler.stop, length)):
                _take_up(word[run], received[run], posterior[run])
            decode_word(posterior, messages, patient[place], scratch)
            decided = decide(posterior, decisions) > DECIDED_SHARE * 8 * len(decisions)
            crc = tables.block_crc if blocks > 1 else tables.payload_crc
            passes = decided and remainder(decisions, crc, 0) == 0
            spared = scratch.z // LIFTS_PER_SPARED_CHECK
            passes = passes and (blocks > 1 or checks_hold(scratch, CORE_ROWS, spared))
            state.crc_ok[f, block] = passes
            tried = True
            if not resumes and not state.crc_ok[f, block]:
                kept, state.resumes[f, block] = state.messages[f, block], True
                for n in range(len(messages)):
                    kept[n] = messages[n]
        if tried and blocks > 1:
            _check_payload(tables, state.decisions[f], state.crc_ok[f])


@kernel
def _feed_back(
    frames: np.ndarray, tables: TransportTables, state: _State, prior: np.ndarray
) -> np.ndarray:
    _, blocks, length = state.posterior.shape
    word = np.empty(length, np.int8)
    sent, row = np.empty((2, tables.most_sent), np.int8)
    doubt = np.zeros(len(frames))
    for place, f in enumerate(frames):
        for block in range(blocks):
            received, posterior = state.received[f, block], state.posterior[f, block]
            if state.crc_ok[f, block]:
                for n in range(length):
                    word[n] = -LIMIT if posterior[n] < 0 else LIMIT
            else:
                for n in range(length):
                    word[n] = _clamp(posterior[n] - received[n], -LIMIT, LIMIT)
            sent_bits, done = _sent_bits(tables, block), 0
            while done < sent_bits:
                for run in range(len(tables.ring)):
                    count = min(tables.ring[run, 1] - tables.ring[run, 0], sent_bits - done)
                    source, target = word[tables.ring[run, 0] :], sent[done:]
                    for n in range(count):
                        target[n] = source[n]
                    done += count
            certainty = np.int32(0)
            for n in range(sent_bits):
                size = _clamp(sent[n], -_CERTAIN_STEPS, _CERTAIN_STEPS)
                certainty = np.int32(certainty + size * size)
            doubt[place] += sent_bits - certainty / _CERTAIN_STEPS**2
            _spread(sent[:sent_bits], tables, block, row, prior[f])
    return doubt


@nonallocating
def _spread(
    sent: np.ndarray, tables: TransportTables, block: int, row: np.ndarray, prior: np.ndarray
) -> None:
    """A block's steps in the ring's order -> nats in one frame's prior."""
    symbols, streams = len(sent) // tables.bits, tables.streams
    for stream in range(streams):
        first, last, place = _row(tables, block, stream)
        for bit in range(tables.bits):
            source, target = (
                sent[bit * symbols + place :],
                prior[tables.first_stream + stream, bit, first:last],
            )
            if streams > 1:
                for n in range(np.uintp(len(target))):
                    row[n] = source[n * np.uintp(streams)]
                source = row
            signs = tables.signs[stream, bit, first:last]
            for n in range(len(target)):
                target[n] = np.float32(np.int8(source[n] * signs[n])) * np.float32(
                    1 / STEPS_PER_NAT
                )


class CompiledUserDecoder:
    """A `CombiningDecoder`, for a user whose code is a `TransportBlock`.

    It takes LLRs and priors as contiguous float32, whose rows may be longer than the elements.
    """

    def __init__(self, user: UserFormat, frames: int) -> None:
        code = user.code
        assert isinstance(code, TransportBlock)
        self._user, self._code, self._tables = user, code, transport_tables(user)
        self._scratch = ldpc_scratch(code.ldpc, code.columns, MAX_ITERATIONS)
        blocks, word_bits = (frames, code.blocks), code.columns * code.ldpc.z
        self.crc_ok = np.zeros(blocks, bool)
        self._state = _State(
            resumes=np.zeros(blocks, bool),
            crc_ok=self.crc_ok,
            received=np.empty((*blocks, word_bits), np.int8),
            posterior=uninitialised(np.int8, *blocks, word_bits),
            messages=uninitialised(np.int8, *blocks, self._scratch.message_bytes),
            decisions=np.zeros((*blocks, code.block_bits // 8), np.uint8),
            earlier=_NO_EARLIER,
            first_messages=uninitialised(np.int8, self._scratch.message_bytes),
        )

    def decode(self, frames: np.ndarray, llr: Tensor, patient: np.ndarray) -> None:
        _decode(frames, self._checked(llr), patient, self._tables, self._state, self._scratch)

    def feed_back(self, frames: np.ndarray, prior: Tensor) -> np.ndarray:
        return _feed_back(frames, self._tables, self._state, self._checked(prior))

    def decoded(self) -> Decoded:
        decisions, size = self._state.decisions, self._code.payload_bytes
        if self._code.blocks > 1:
            decisions = decisions[..., :-3]
        return Decoded([blocks.tobytes()[:size] for blocks in decisions], self.crc_ok)

    def combine(self, earlier: np.ndarray) -> None:
        if earlier.shape != self._state.received.shape:
            raise ValueError(f"a soft buffer shaped {earlier.shape} does not fit these blocks")
        self._state = self._state._replace(earlier=np.ascontiguousarray(earlier, np.int8))

    def soft_buffer(self) -> np.ndarray:
        return kept_steps(self._code, self._state.received, self._state.posterior, self.crc_ok)

    def _checked(self, soft_bits: Tensor) -> np.ndarray:
        """The kernels check no bounds."""
        frames, streams, bits, elements = soft_bits.shape
        if (
            frames < len(self.crc_ok)
            or streams < self._user.streams.stop
            or bits < self._tables.bits
            or elements * self._tables.streams < self._tables.symbol_ends[-1]
        ):
            raise ValueError(f"LLRs shaped {tuple(soft_bits.shape)} do not hold this user's bits")
        return soft_bits.numpy()
