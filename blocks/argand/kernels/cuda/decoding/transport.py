"""The twin of `TorchUserDecoder` for transport blocks: rate dematching, LDPC, CRCs and priors.

A CRC is linear, so it is the sum of a table's entries for the bits that are set. Threads share that
sum.
"""

from operator import xor
from typing import Any

from argand.fec.ldpc import CORE_ROWS, LIFTS_PER_SPARED_CHECK
from argand.fec.ldpc_decoder import CHANNEL_LIMIT, LIMIT, STEPS_PER_NAT
from argand.fec.transport import DECIDED_SHARE
from argand.kernels.cuda.decoding.arrays import BlockFacts
from argand.kernels.cuda.decoding.ldpc import (
    LARGEST_LIFT,
    LONGEST_WORD,
    decode_word,
    failed_checks,
    limited,
)
from argand.kernels.cuda.language import Array, Kernel
from argand.kernels.cuda.slots import Step, i8
from argand.kernels.cuda.values import Int, rounded, where
from argand.phy.decoding import CERTAIN_NATS

_BLOCK_CRC_BITS = 24


def _facts(w: Any, block: Int) -> BlockFacts:
    return BlockFacts(*(w.block_facts[block, n] for n in range(len(BlockFacts._fields))))


def _soft_bit(facts: BlockFacts, frame: Int, sent: Int) -> tuple:
    """Where the LLR of the block's bit that is `sent`-th in the circular buffer lies."""
    symbol = facts.first_symbol + sent % facts.symbols
    stream, element = facts.first_stream + symbol % facts.streams, symbol // facts.streams
    return frame, stream, sent // facts.symbols, element


def _ring_bits(facts: BlockFacts) -> Int:
    return facts.ring_end - facts.ring_begin - (facts.parity_begin - facts.block_bits)


def _dematched(k: Kernel, w: Any, facts: BlockFacts, frame: Int, bit: Int) -> Int:
    """What the channel says of one bit of the word, in steps. Its copies add up."""

    def steps(sent: Int) -> Int:
        llr = w.llr[_soft_bit(facts, frame, sent)] * STEPS_PER_NAT
        size = rounded(abs(llr).at_least(0).at_most(CHANNEL_LIMIT))  # zero for NaN
        return where(llr < 0, -size, size) * w.signs[facts.first_sign + sent]

    filler_bits = facts.parity_begin - facts.block_bits
    first = bit - facts.ring_begin - filler_bits * (bit >= facts.block_bits)
    first = (first + _ring_bits(facts) - facts.ring_start) % _ring_bits(facts)
    is_filler = (bit >= facts.block_bits) & (bit < facts.parity_begin)
    is_outside = (bit < facts.ring_begin) | (bit >= facts.ring_end)
    end = where(is_filler | is_outside, first, facts.symbols * facts.bits)
    total = k.sum(map(steps, k.range(first, end, _ring_bits(facts))))
    return where(is_filler, LIMIT, total.within(-CHANNEL_LIMIT, CHANNEL_LIMIT))


def _remainder(k: Kernel, w: Any, word: Array, crc: Int, bits: Int) -> Int:
    terms = (where(word[n] < 0, w.crc_powers[crc, bits - 1 - n], 0) for n in k.threads(bits))
    return k.block_sum(terms, xor)


def forget_blocks(k: Kernel, w: Any) -> None:
    """Start the `fresh` frames."""
    for f, block in k.everywhere(w.fresh, w.size.block):
        w.resumes[f, block] = w.crc_ok[f, block] = 0


def decode_blocks(k: Kernel, w: Any) -> None:
    """Take up new LLRs, decode and check, for each block that has not passed."""
    word = k.shared(i8, LONGEST_WORD)
    for f, block in k.blocks(w.decoded, w.size.block):
        with k.when(~w.crc_ok[f, block]):
            facts, resumes = _facts(w, block), w.resumes[f, block]
            for bit in k.threads(facts.word_bits):
                here = f, block, bit
                before, received = where(resumes, (w.posterior[here], w.received[here]), (0, 0))
                word[bit] = after = limited(before + _dematched(k, w, facts, f, bit) - received)
                w.received[here] = received + after - before
            decode_word(k, w, facts, word, lambda n: (f, block, n), resumes, w.patient[f])
            for bit in k.threads(facts.word_bits):
                w.posterior[f, block, bit] = word[bit]

            decided = k.block_sum(~~word[n] for n in k.threads(facts.block_bits))
            passes = (decided > DECIDED_SHARE * facts.block_bits) & ~_remainder(
                k, w, word, facts.crc, facts.block_bits
            )
            is_lone = facts.blocks.equals(1)
            failed = failed_checks(k, w, facts, word, CORE_ROWS * is_lone)
            data_bits = where(is_lone, 0, facts.block_bits - _BLOCK_CRC_BITS)
            share = _remainder(k, w, word, facts.payload_crc, data_bits)
            for _ in k.threads(1):
                w.resumes[f, block], w.remainder[f, block] = 1, share
                w.crc_ok[f, block] = passes & (failed <= facts.z // LIFTS_PER_SPARED_CHECK)


def finish_payloads(k: Kernel, w: Any) -> None:
    """Pack the decisions. Where all blocks pass but the whole does not, fail them all."""
    for place, block, byte in k.everywhere(w.decoded[0], w.size.block, w.size.block_byte):
        bits = [w.posterior[w.decoded[place + 1], block, 8 * byte + n] < 0 for n in range(8)]
        w.decisions[place, block, byte] = sum(bit << 7 - n for n, bit in enumerate(bits))
    for f, first in k.everywhere(w.decoded, w.size.block):
        facts = _facts(w, first)
        with k.when(~facts.place & (facts.blocks > 1)):
            end, whole = first + facts.blocks, k.variable(0)
            for block in k.range(first, end):
                # Move the remainder past this block's data. The table has 24 shifts built in.
                shift, before = facts.block_bits - 2 * _BLOCK_CRC_BITS, whole.value
                moved = (
                    where(before >> n & 1, w.crc_powers[facts.payload_crc, shift + n], 0)
                    for n in k.range(_BLOCK_CRC_BITS)
                )
                whole.value = k.sum(moved, xor) ^ w.remainder[f, block]
            failed = k.sum(~w.crc_ok[f, block] for block in k.range(first, end))
            for block in k.range(first, where(~failed & ~~whole.value, end, first)):
                w.crc_ok[f, block] = 0


def feed_back(k: Kernel, w: Any) -> None:
    """Write each bit's extrinsic LLR into `prior`, and sum each block's doubt."""
    certain = CERTAIN_NATS * STEPS_PER_NAT
    for f, block in k.blocks(w.fed_back, w.size.block):
        facts, has_passed, certainty = _facts(w, block), w.crc_ok[f, block], k.variable(0)
        sent_bits = facts.symbols * facts.bits
        for sent in k.threads(sent_bits):
            bit = facts.ring_begin + (facts.ring_start + sent) % _ring_bits(facts)
            bit += (facts.parity_begin - facts.block_bits) * (bit >= facts.block_bits)
            posterior = w.posterior[f, block, bit]
            added = (posterior - w.received[f, block, bit]).within(-LIMIT, LIMIT)
            steps = where(has_passed, where(posterior < 0, -LIMIT, LIMIT), added)
            sign = w.signs[facts.first_sign + sent]
            w.prior[_soft_bit(facts, f, sent)] = steps * sign / STEPS_PER_NAT
            certainty.value += (steps * steps).at_most(certain**2)
        total = k.block_sum([certainty.value])
        for _ in k.threads(1):
            # In integers first, as a fused multiply-add would leave a sure block some doubt.
            w.block_doubt[f, block] = (sent_bits * certain**2 - total) / certain**2


DECODING = (Step(decode_blocks, threads=LARGEST_LIFT), Step(finish_payloads), Step(feed_back))
