"""Hybrid ARQ: what each process's earlier transmissions leave for its next one.

Threads decode slots at once, so each grant gets a `Turn` while they are still in order. A turn
waits for the one before it only if it is a retransmission.
"""

from concurrent.futures import Future
from itertools import count
from typing import NamedTuple

import numpy as np

from argand.fec import LdpcCode, TransportBlock
from argand.phy.joint import UserReading
from argand.stream.uplink.packets import Outcome
from argand.stream.uplink.slots import GrantedSlot
from argand.waveform.nr.grants import MOST_PROCESSES, Grant

MOST_SOFT_BITS = 2**27
"""Each takes a byte. Past this, the processes that were used longest ago are forgotten."""


class BlockNumbers:
    """Numbers the blocks of grants that it is shown in order, whether they are received or not."""

    def __init__(self) -> None:
        self._numbers = count()
        self._latest: dict[tuple[int, int], int] = {}

    def follow(self, grant: Grant) -> int:
        """That of this grant's block."""
        last = self._latest.pop(grant.process, None)
        number = next(self._numbers) if grant.new_data or last is None else last
        self._latest[grant.process] = number
        if len(self._latest) > MOST_PROCESSES:
            del self._latest[next(iter(self._latest))]
        return number

    def forget(self) -> None:
        """No later grant carries an earlier one's block."""
        self._latest.clear()


class _Block(NamedTuple):
    """What is known of one. Should a new block's grant be lost, that block comes as a repeat."""

    soft_buffer: np.ndarray | None = None
    is_delivered: bool = False
    last_delivered: int | None = None  # a hash of the payload, which may be an earlier block's


class Turn:
    """One grant's place in its process. It must be ended, by `conclude` or else by `skip`.

    Args:
        before: the outcome of its process's last turn, unless its block is said to be new.
        is_same_block: as far as is known.
    """

    def __init__(self, before: Future[_Block] | None, is_same_block: bool) -> None:
        self._before, self._is_same_block = before, is_same_block
        self.after = Future[_Block]()

    def soft_buffer(self) -> np.ndarray | None:
        """That of the block's earlier transmissions, once they have been decoded."""
        return self._known().soft_buffer

    def conclude(self, reading: UserReading | None, is_silent: bool) -> Outcome:
        """Take in this transmission. `is_silent` says that its pilots were not seen."""
        known = self._known()
        if reading and reading.crc_ok:
            payload = hash(reading.payload)
            outcome = Outcome.repeat if payload == known.last_delivered else Outcome.ok
            known = _Block(is_delivered=True, last_delivered=payload)
        elif is_silent:
            outcome = Outcome.dtx
        else:
            outcome = Outcome.repeat if known.is_delivered else Outcome.failed
            known = known._replace(soft_buffer=reading.soft_buffer) if reading else known
        self.after.set_result(known)
        return outcome

    def skip(self) -> None:
        """Unless it is concluded, pass on what was known before it."""
        if not self.after.done():
            self.after.set_result(self._known())

    def _known(self) -> _Block:
        known = self._before.result() if self._before else _Block()
        return known if self._is_same_block else _Block(last_delivered=known.last_delivered)


class _Latest(NamedTuple):
    identity: tuple[int, int, LdpcCode]  # the block's number, size and code
    soft_bits: int  # the most that it may hold
    after: Future[_Block]


class Harq:
    """The processes of all users. One thread gives out the turns."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int], _Latest] = {}
        self._soft_bits = 0

    def turns(self, granted: GrantedSlot) -> list[Turn]:
        """One for each grant of the next slot."""
        processes = [pusch.grant.process for pusch in granted.puschs]
        # All are taken first, so that no turn can wait for another of its own slot.
        earlier = [*map(self._take, processes)]
        turns = []
        for pusch, number, last in zip(granted.puschs, granted.blocks, earlier, strict=True):
            block = pusch.codeword.block
            identity = number, block.payload_bits, block.ldpc
            before = last.after if last and not pusch.grant.new_data else None
            turns.append(Turn(before, last is not None and last.identity == identity))
            self._put(pusch.grant.process, _Latest(identity, _word_bits(block), turns[-1].after))
        return turns

    def _take(self, process: tuple[int, int]) -> _Latest | None:
        if last := self._latest.pop(process, None):
            self._soft_bits -= last.soft_bits
        return last

    def _put(self, process: tuple[int, int], latest: _Latest) -> None:
        self._take(process)
        self._latest[process] = latest
        self._soft_bits += latest.soft_bits
        while self._soft_bits > MOST_SOFT_BITS or len(self._latest) > MOST_PROCESSES:
            self._take(next(iter(self._latest)))


def _word_bits(block: TransportBlock) -> int:
    return block.blocks * block.ldpc.columns * block.ldpc.z
