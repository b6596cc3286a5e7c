"""The block that follows a cell through a stream, and gives its slots with their grants."""

import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from statistics import fmean

from argand.phy.turbo import Receiver
from argand.runtime.block import Block
from argand.runtime.items import Samples
from argand.stream.frontend.buffer import SampleBuffer
from argand.stream.sync.clock import GROUP_SLOTS
from argand.stream.uplink.harq import BlockNumbers
from argand.stream.uplink.lock import CellLock
from argand.stream.uplink.search import CellSearch
from argand.stream.uplink.slots import GrantedSlot, GrantedSlots, SlotMeter
from argand.stream.uplink.unheard import Unheard
from argand.waveform.nr.carrier import SYMBOLS
from argand.waveform.nr.pusch import BlockSizes, symbols_of
from argand.waveform.nr.scheduled import NrCell

_HELD_S = 0.25  # of samples that were searched in vain, in case the next search succeeds
_HISTORY_FRAMES = 20  # of the log before a lock, whose grants give retransmissions their size
_CHECK_SLOTS = 1024  # with signal, after which a lock must be confirmed again
_HURRIED_WINDOWS = 4  # of which one is searched, if the source cannot wait
_OTHER_CFO = 0.2  # subcarriers; a lock follows less than this by itself
_POLL_S = 0.005


class _Pace(Enum):
    STEADY = auto()  # wait for whole groups of slots
    HURRIED = auto()
    PAUSED = auto()  # no more samples may come for a while
    ENDED = auto()


class GrantFinder(Block):
    """Clean `Samples` at the cell's rate -> `GrantedSlots`. It bridges gaps of known length.

    A slot whose pilots are not seen is held back for a while. If a search then finds the cell
    elsewhere, the slot is read again. If not, nothing was sent in it.

    Args:
        receiver: decodes a block now and then, to be sure of the frame's number.
        can_wait: a live source does, so searches need not hurry.
    """

    def __init__(self, cell: NrCell, receiver: Receiver, can_wait: bool) -> None:
        self._cell, self._meter, self._can_wait = cell, SlotMeter(cell), can_wait
        self.search = CellSearch(self._meter, receiver)
        self._window = self.search.window_samples
        self._numbers = BlockNumbers()
        self._expected: int | None = None  # the log's slot, as the last lock had it
        self._given_slot: int | None = None  # the log's last that was given
        self._unheard = Unheard()
        self._is_interrupted = self._is_live = False
        self._restart()

    def _restart(self) -> None:
        self._buffer = SampleBuffer()
        self._arrivals: deque[tuple[int, float]] = deque()  # the end of each run, and when it came
        self._lock: CellLock | None = None
        self._given = self._search_at = self._paused_at = self._jumped_at = -(2**62)  # samples
        self._doubtful: list[GrantedSlot] = []

    def process(self, item: Samples) -> Iterator[GrantedSlots]:
        if item.restarted:
            yield from self.finish()
        self._is_live = item.arrived_s is not None
        self._buffer.add(item)
        self._arrivals.append((item.end_sample, item.arrived_s or time.monotonic()))
        yield from self._advance(_Pace.STEADY)
        # Samples that outrun their grants must wait, rather than pile up.
        most = self._cell.log.wait_s * self._cell.sample_rate_hz + 4 * self._window
        while item.first_sample - self._position > most and not self._is_interrupted:
            time.sleep(_POLL_S)
            yield from self._advance(_Pace.STEADY)

    def flush(self) -> Iterator[GrantedSlots]:
        return self._advance(_Pace.HURRIED)

    def drain(self) -> Iterator[GrantedSlots]:
        """Give all that can be given, as the source has paused."""
        return self._advance(_Pace.PAUSED)

    def finish(self) -> Iterator[GrantedSlots]:
        yield from self._advance(_Pace.ENDED)
        while self._buffer and self._position < self._buffer.end and not self._is_interrupted:
            time.sleep(_POLL_S)
            yield from self._advance(_Pace.ENDED)
        yield from self._item(self._unheard.release(math.inf))
        self._restart()

    def interrupt(self) -> None:
        self._is_interrupted = True

    @property
    def _is_pressed(self) -> bool:
        return self._is_live and not self._can_wait

    @property
    def _position(self) -> int:
        """The first sample that has been neither searched nor followed."""
        return self._lock.start(self._lock.next_slot) if self._lock else self._search_at

    def _advance(self, pace: _Pace) -> Iterator[GrantedSlots]:
        if not self._buffer:
            return
        last = None
        while (state := (self._lock, self._position)) != last:
            last = state
            if self._lock:
                yield from self._follow(self._lock, pace)
            else:
                self._acquire(pace)
        if self._lock:
            first = self._doubtful[0].slot.start if self._doubtful else self._position
            needed = first - self._window
        else:
            needed = self._search_at - round(_HELD_S * self._cell.sample_rate_hz)
        self._buffer.release(needed)
        while len(self._arrivals) > 1 and self._arrivals[0][0] <= needed:
            self._arrivals.popleft()

    def _acquire(self, pace: _Pace) -> None:
        """Search the next window, once it, the one after it and their grants have come."""
        buffer, log = self._buffer, self._cell.log
        begin = self._search_at = buffer.next_held(self._search_at)
        is_whole = begin + 2 * self._window <= buffer.end or pace is _Pace.ENDED
        is_last_chance = pace is _Pace.PAUSED and self._paused_at != buffer.end
        if begin >= buffer.end or not (is_whole or is_last_chance):
            return
        if not self._has_waited(begin + 2 * self._window):
            return
        expected = log.likeliest_slot() if log.wait_s or self._expected is None else self._expected
        is_hurried = self._is_pressed and pace in (_Pace.STEADY, _Pace.HURRIED)
        if lock := self.search.search(buffer, begin, expected, is_hurried):
            self._take(lock, begin - round(_HELD_S * self._cell.sample_rate_hz))
        elif is_whole:
            self._search_at += self._window * (_HURRIED_WINDOWS if is_hurried else 1)
        else:
            self._paused_at = buffer.end

    def _take(self, lock: CellLock, begin: int) -> None:
        """Follow a lock from a sample on, but give no slot twice."""
        self._lock, self._doubtful = lock, []
        self._group: list[GrantedSlot] = []
        self._unchecked, lock.rivals.is_followed = 0, True
        lock.go_to(max(begin, self._given, self._buffer.begin - self._cell.layout.frame_samples))
        self._recall(lock)

    def _recall(self, lock: CellLock) -> None:
        """Start afresh at the lock's place in the log."""
        self._sizes = BlockSizes()
        here = self._unheard_from = lock.next_slot + lock.rivals.leader
        history = range(here - _HISTORY_FRAMES * self._cell.carrier.slots, here)
        if (given := self._given_slot) is None or given not in history:
            self._numbers.forget()
        for slot in history:
            for pusch in self._cell.puschs(slot, self._sizes):
                if given is not None and slot > given:
                    self._numbers.follow(pusch.grant)

    def _follow(self, lock: CellLock, pace: _Pace) -> Iterator[GrantedSlots]:
        """Take the rest of a group of slots, or as much of it as the pace asks for."""
        ordinals = self._ready(lock, pace)
        if ordinals and (telling := lock.rivals.telling(ordinals)):
            leader = lock.rivals.leader
            whole = [n for n in telling if self._is_held(lock.start(n), range(SYMBOLS))]
            lock.rivals.weigh([lock.slot(self._buffer, n) for n in whole])
            if lock.rivals.leader != leader:
                self._recall(lock)
        sure = []
        for ordinal in ordinals:
            if granted := self._granted(lock, ordinal):
                self._group.append(granted)
                self._doubtful.append(granted)
                if lock.is_borne_out(granted, ends_doubt=len(self._doubtful) > 1):
                    sure += self._doubtful
                    self._doubtful = []
                    self._unchecked += 1
                    self._unheard_from = ordinal + lock.rivals.leader + 1
        yield from self._give(sure, lock)
        if ordinals:
            lock.next_slot = ordinals.stop
            self._expected = ordinals.stop + lock.rivals.leader
            self._cell.log.release(self._expected)
            if not ordinals.stop % GROUP_SLOTS:
                self._end_group(lock)
        if self._doubtful:
            is_old = self._position - self._doubtful[0].slot.start >= 2 * self._window
            if is_old or not self._lock or (pace.value >= _Pace.PAUSED.value and not ordinals):
                yield from self._settle_doubt(lock)

    def _ready(self, lock: CellLock, pace: _Pace) -> range:
        """The group's next slots whose samples and grants have come."""
        layout, first = self._cell.layout, lock.next_slot
        reach = {
            _Pace.PAUSED: layout.span_samples - layout.guard_samples // 2,
            _Pace.ENDED: 1,
        }.get(pace, layout.span_samples + self._meter.margin)
        settled = self._cell.log.settled_before() - int(lock.rivals.shifts.max())

        def is_ready(ordinal: int) -> bool:
            end = lock.start(ordinal) + reach
            return end <= self._buffer.end and (ordinal < settled or self._has_waited(end))

        group = range(first, first + GROUP_SLOTS - first % GROUP_SLOTS)
        if is_ready(group[-1]):
            return group
        count = (
            0 if pace is _Pace.STEADY else bisect_left(group, True, key=lambda n: not is_ready(n))
        )
        return group[:count]

    def _granted(self, lock: CellLock, ordinal: int) -> GrantedSlot | None:
        puschs = self._cell.puschs(ordinal + lock.rivals.leader, self._sizes)
        blocks = [self._numbers.follow(pusch.grant) for pusch in puschs]
        pilots = [pusch.pilots for pusch in puschs]
        if not (puschs and self._is_held(lock.start(ordinal), symbols_of(pilots))):
            return None
        slot = lock.slot(self._buffer, ordinal)
        return GrantedSlot(slot, puschs, [self._meter.sight(slot, each) for each in puschs], blocks)

    def _is_held(self, start: int, symbols: range) -> bool:
        """Whether these symbols of a slot have come, but perhaps for a part of a prefix."""
        layout = self._cell.layout
        first, last = (start + int(layout.body_starts[n]) for n in (symbols[0], symbols[-1]))
        return self._buffer.holds(first, last + layout.fft_size - layout.guard_samples)

    def _end_group(self, lock: CellLock) -> None:
        log, here = self._cell.log, lock.next_slot + lock.rivals.leader
        if (not self._group and log.has_jumped()) or log.may_hide_cycle(self._unheard_from, here):
            self._search_at, self._lock, self._expected = self._position, None, self._unheard_from
            log.release(None)
        lock.learn(self._group)
        self._group = []
        if self._unchecked >= _CHECK_SLOTS:
            self._unchecked, lock.rivals.is_confirmed = 0, False

    def _settle_doubt(self, lock: CellLock) -> Iterator[GrantedSlots]:
        first = self._doubtful[0].slot
        expected, begin = first.ordinal + lock.rivals.leader, first.start
        other = self.search.search(self._buffer, begin, expected, self._is_pressed, is_new=False)
        is_lost = fmean(each.is_plain for slot in self._doubtful for each in slot.sightings) < 0.1
        if other and (other.rivals.is_confirmed or is_lost):
            moved = other.start(expected - other.rivals.leader) - first.start
            is_retuned = abs(other.cfo - lock.cfo) > _OTHER_CFO
            differs = is_retuned or abs(moved) > self._cell.layout.guard_samples
            if differs and begin > self._jumped_at + self._window:  # or two could take turns
                self._jumped_at = begin
                self._take(other, begin - self._window)
                return
        doubtful, self._doubtful = self._doubtful, []
        if self._cell.has_live_grants or not self._unheard.keep(doubtful, lock.rivals.leader):
            yield from self._give(doubtful, lock)

    def _give(self, slots: list[GrantedSlot], lock: CellLock) -> Iterator[GrantedSlots]:
        if slots:
            first, self._given_slot = (slots[n].slot.ordinal + lock.rivals.leader for n in (0, -1))
            self._given = slots[-1].slot.start + self._cell.layout.span_samples // 2
            yield from self._item(self._unheard.release(first) + slots)

    def _item(self, slots: list[GrantedSlot]) -> Iterator[GrantedSlots]:
        if not slots:
            return
        starts, span = [granted.slot.start for granted in slots], self._cell.layout.span_samples
        if not self._is_live:
            yield GrantedSlots(slots, starts)
            return
        read_s, now = [self._arrived_s(start + span) for start in starts], time.monotonic()
        arrived_s = [min(each + self._cell.log.wait_s, now) for each in read_s]
        yield GrantedSlots(slots, starts, arrived_s, read_s)

    def _arrived_s(self, end: int) -> float:
        place = bisect_left(self._arrivals, end, key=lambda arrival: arrival[0])
        return self._arrivals[min(place, len(self._arrivals) - 1)][1]

    def _has_waited(self, end: int) -> bool:
        """Whether it is too late for any grant of the samples before `end`."""
        return time.monotonic() - self._arrived_s(end) >= self._cell.log.wait_s
