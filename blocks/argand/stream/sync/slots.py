"""Finding frames that follow a schedule.

Without a lock, it searches one window of samples after another. With one, it measures every
slot, and holds back those that leave doubt. A convincing slot settles the doubtful ones before it.
A whole window of doubt starts a new search, in case the timing has jumped; if that finds nothing
new, the lock runs on through the fade. Every new lock goes back over the samples held.

A slot whose offset, delay or pilots are not what the lock expects is examined alone, and the lock
jumps to what it shows. So a step costs at most the slot that it falls in.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from argand.kernels import compiled
from argand.kernels.cuda.driver import hand_over
from argand.phy.stretch import Stretch
from argand.phy.sync.slot_meter import PLAIN_EVIDENCE, Measurement, SlotMeter
from argand.phy.sync.slots import Acquisition, SlotSearch, Timing
from argand.runtime.items import Cut, RawFrames
from argand.stream.sync.clock import GROUP_SLOTS
from argand.stream.sync.finder import KEPT_STAGES, FrameFinder
from argand.stream.sync.lock import Lock, Sighting
from argand.waveform import FrameLayout, Schedule, Waveform

if TYPE_CHECKING:
    from argand.stream.sync.ahead import MeterAhead

_WINDOW_SLOTS, _WINDOW_PAIRS = 16, 96  # the least that a window has
_SEARCH_SLOTS, _SEARCH_PAIRS = 4, 20_000  # of a wide band's window, a search needs only so much
_PROOF_PAIRS = 32  # searches overlap by so many, so that no short transmission is cut in two
_HOLD_WINDOWS = 8
_TRUSTED_SLOTS = 64  # after so many, the offset is examined even if nothing seems amiss
_SUSPICIOUS = 0.4
_SMALL_STEP = 0.03  # subcarriers; a slot may differ from the lock by so much without moving it
_PLAIN_PROFILES = 2  # in a group
_CONVINCING = 8.0  # log-likelihood ratio of pilots against noise
_MISTIMED_SLOTS = 3  # so many with pilots but no prefixes start a search at once
_SWITCH_COST = 4.0  # the same, for the signal starting or stopping


class _Slot(NamedTuple):
    start: int
    cut: Cut  # those measured with it
    row: int  # its place among them
    number: int
    log_odds: float
    is_timed: bool  # pilots outlast a jump in timing that ruins the data, but the prefixes do not


class _Path(NamedTuple):
    """A survivor in the two-state Viterbi search over whether each slot has signal."""

    score: float
    slots: list[_Slot]  # those with signal

    def or_switch_from(self, other: "_Path") -> "_Path":
        """This path, unless the other is better even after paying for a change of state."""
        switched = other.score - _SWITCH_COST
        return self if self.score >= switched else _Path(switched, other.slots)


def _likeliest(slots: list[_Slot]) -> list[_Slot]:
    """Those that have signal, on the best path."""
    if len(slots) == 1:
        return slots if slots[0].log_odds > 0 else []
    absent = present = _Path(0.0, [])
    for slot in slots:
        before = present.or_switch_from(absent)
        absent = absent.or_switch_from(present)
        present = _Path(before.score + slot.log_odds, [*before.slots, slot])
    return present.slots if present.score > absent.score else absent.slots


def _cuts_of(slots: list[_Slot], run: slice) -> list[Cut]:
    cuts = []
    for _, together in groupby(slots[run], lambda slot: id(slot.cut)):
        first, *rest = together
        rows = [first.row, *(slot.row for slot in rest)]
        cuts.append(first.cut._replace(starts=first.cut.starts[rows], cfo=first.cut.cfo[rows]))
    return cuts


@lru_cache(KEPT_STAGES)
def _stages(
    layout: FrameLayout, schedule: Schedule, max_cfo_subcarriers: float
) -> tuple[SlotMeter, SlotSearch]:
    """The meter as a PyTorch stage, which its twins are made from, and the compiled search."""
    search = SlotSearch(layout, schedule, max_cfo_subcarriers)
    return search.meter, compiled(search)


class SlotFinder(FrameFinder):
    """Acquires a `Lock` with a `SlotSearch`, and then emits the slots that show signal."""

    def __init__(self, waveform: Waveform, device: torch.device | str) -> None:
        super().__init__(waveform, device)
        assert waveform.schedule
        self._schedule = waveform.schedule
        max_cfo_subcarriers = waveform.max_cfo_hz / waveform.spacing_hz
        self._meter, self._search = _stages(self.layout, self._schedule, max_cfo_subcarriers)
        self._span = self.layout.span_samples
        self._window_slots = max(_WINDOW_SLOTS, _WINDOW_PAIRS // self._search.pairs)
        self._window = self._window_slots * waveform.period_samples
        enough = max(_SEARCH_SLOTS, _SEARCH_PAIRS // self._search.pairs)
        self._look = min(self._window_slots, enough) * waveform.period_samples
        self._overlap = -(-_PROOF_PAIRS // self._search.pairs) * waveform.period_samples
        self._lock: Lock | None = None
        self._group: list[Sighting] = []
        self._doubtful: list[_Slot] = []
        self._ready: list[_Slot] = []
        self._searched = self._delivered = 0  # the ends of the last window and the last slot out
        self._heard = 0  # the last sample at which there is known to have been signal
        self._examined_slot = 0
        self._suspicion = 0.0  # the share of recent slots that lacked pilots

    def start_run(self, restarted: bool) -> None:
        if restarted or self.begin - self._heard > _HOLD_WINDOWS * self._window:
            self._lock = None
        self._searched = self._delivered = self.begin
        self._doubtful = []
        if "_ahead" in vars(self):
            self._ahead.forget()
        if self._lock:  # the gap's length is known, so the timing still holds
            self._go_to(self._lock, self.begin)

    def find(self, final: bool, hurried: bool) -> Iterator[RawFrames]:
        while True:
            lock = self._lock
            has_waited = not self._group and len(self._doubtful) >= self._window_slots
            overdue = lock and (has_waited or self._is_mistimed())
            if lock and not overdue and self._follow(lock, final, hurried):
                continue
            end = lock.start(lock.next_slot) if overdue and lock else self._searched + self._look
            unsettled = self._doubtful if lock else self._searched < self.end
            if overdue or (not lock and end <= self.end):
                self._look_again(end, final=False)
            elif final and unsettled:
                self._look_again(self.end, final=True)
            else:
                break
        yield from self._deliver()
        # A new lock goes back three strides at most, and never over slots that are out.
        reached = min(self.end, lock.start(lock.next_slot) if lock else self._searched)
        earliest = reached - 3 * self._stride - self._overlap
        self.release(max(earliest, self._earliest_start - self.layout.fft_size))

    @property
    def _earliest_start(self) -> int:
        """Of the next slot. If samples were lost in the last one, it starts before that ends."""
        return self._delivered - self.layout.frame_samples // 2

    @property
    def _stride(self) -> int:
        """The samples between searches: a window of doubt under a lock, and else one look."""
        return self._window if self._lock else self._look

    def _deliver(self) -> Iterator[RawFrames]:
        ready, self._ready = self._ready, []
        most = self.batch_samples // self.waveform.period_samples
        for first in range(0, len(ready), most):
            slots = ready[first : first + most]
            starts, numbers = [slot.start for slot in slots], [slot.number for slot in slots]
            yield from self.emit(starts, numbers, partial(_cuts_of, slots))

    def _go_to(self, lock: Lock, sample: int) -> None:
        lock.go_to(sample - self.layout.guard_samples)
        self._group = []

    def _starts(self, lock: Lock, most: int, end: int) -> list[int]:
        starts = (lock.start(lock.next_slot + n) for n in range(most))
        return [*takewhile(lambda start: start + self._span <= end, starts)]

    def _measure(
        self, lock: Lock, starts: list[int], group: list[Sighting], later: Sequence[int] = ()
    ) -> list[tuple[Cut, int, Sighting]]:
        """The next slots of a group: each one's cut, its place in that, and what it shows.

        A GPU also measures the `later` ones, which will be asked for next.
        """
        found: list[tuple[Cut, int, Sighting]] = []
        profiles = _PLAIN_PROFILES - sum(slot.evidence > PLAIN_EVIDENCE for slot in group)
        count = len(starts) + len(later)
        numbers = (lock.next_slot + np.arange(count)) % len(self._schedule.starts)

        def add(samples: Tensor | Stretch, firsts: np.ndarray, seen: Measurement) -> None:
            cut = Cut(samples, firsts, np.full(len(firsts), lock.cfo), lock.drift_ppm)
            slots = map(Sighting, *(each.tolist() for each in seen[:-1]), seen.profile)
            found.extend((cut, row, slot) for row, slot in enumerate(slots))

        if self.gpu and starts:
            try:
                slots = [*starts, *later], numbers.tolist(), len(starts)
                add(*self._ahead(*slots, lock.cfo, profiles))
                if starts[-1] + self._span > self.end:  # it has zeros for samples yet to come
                    self._ahead.forget()
                return found
            except (RuntimeError, MemoryError) as error:
                hand_over(error)
                self.gpu = None
        for samples, firsts in self.cuts(starts, self._span):
            some = numbers[len(found) :][: len(firsts)]
            add(
                samples,
                firsts,
                seen := self._search.meter(samples, firsts, some, lock.cfo, profiles),
            )
            profiles -= int((seen.evidence > PLAIN_EVIDENCE).sum())
        return found

    @cached_property
    def _ahead(self) -> "MeterAhead":
        from argand.stream.sync.ahead import MeterAhead

        def read(begin: int, end: int) -> tuple[int, Stretch]:
            """With room for the lock to move in."""
            begin = min(begin, max(self.begin, begin - self.layout.guard_samples))
            end = max(end, min(self.end, end + self.layout.guard_samples))
            return begin, self.stretch(begin, end)

        assert self.gpu
        return MeterAhead(self.gpu, self._meter, read)

    def _follow(self, lock: Lock, final: bool, hurried: bool) -> bool:
        """Take the next slots of the group. Returns whether there were any."""
        missing = GROUP_SLOTS - len(self._group)
        wanted = min(missing, self.batch_samples // self.waveform.period_samples)
        end = self.end + final * self.layout.guard_samples // 2
        if lock.start(lock.next_slot + (0 if hurried else wanted - 1)) + self._span > end:
            return False
        ahead = self._starts(lock, self.batch_samples if self.gpu else wanted, end)
        starts, later = ahead[:wanted], ahead[wanted:]
        whole_groups = len(later) // GROUP_SLOTS * GROUP_SLOTS
        measured = self._measure(
            lock, starts, self._group, later if hurried else later[:whole_groups]
        )
        for start, (cut, row, slot) in zip(starts, measured, strict=True):
            cut.cfo[row] = lock.own_cfo(slot)
            log_odds = lock.log_odds(slot)
            if self._jumps(lock, start, slot, float(cut.cfo[row]), log_odds):
                return True
            number = lock.next_slot % len(self._schedule.starts)
            is_timed = lock.is_timed(slot)
            self._doubtful.append(_Slot(start, cut, row, number, log_odds, is_timed))
            self._group.append(slot)
            lock.next_slot += 1
            recent = sum(each.log_odds for each in self._doubtful[-4:])
            if max(log_odds, recent) > _CONVINCING and is_timed and not self._suspects(lock, slot):
                self._settle()
            elif self._is_mistimed():
                break
        if len(self._group) == GROUP_SLOTS:
            self._learn(lock)
        return True

    def _is_mistimed(self) -> bool:
        mistimed = (slot.log_odds > _CONVINCING and not slot.is_timed for slot in self._doubtful)
        return sum(mistimed) >= _MISTIMED_SLOTS

    def _suspects(self, lock: Lock, slot: Sighting) -> bool:
        """Whether a search must confirm the lock, as slots too narrow to examine lack pilots."""
        if self._search.pairs < _PROOF_PAIRS / 2 and self._suspicion < _SUSPICIOUS:
            self._suspicion += (lock.lacks_pilots(slot) - self._suspicion) / 4
        return self._suspicion >= _SUSPICIOUS

    def _jumps(self, lock: Lock, start: int, slot: Sighting, cfo: float, log_odds: float) -> bool:
        """Examine the next slot if it is not as expected. Returns whether that moved the lock.

        `cfo` is the slot's own, to within whole subcarriers.
        """
        since = lock.next_slot - self._examined_slot
        delay = lock.own_delay(slot)
        has_moved = abs(cfo - lock.cfo) > _SMALL_STEP
        is_due = since >= _TRUSTED_SLOTS and log_odds > _CONVINCING
        doubts_offset = has_moved or is_due or lock.lacks_pilots(slot)
        if not since or not (delay or doubts_offset):
            return False
        self._examined_slot = lock.next_slot
        number = lock.next_slot % len(self._schedule.starts)
        found = None
        if doubts_offset:
            found = self._search.retune(self.read(start, start + self._span), number, cfo)
        if found is None or abs(found - lock.cfo) <= _SMALL_STEP:
            found = lock.cfo
        late = self._timing_step(lock, start, number, found, delay) if delay else 0
        if not late and found == lock.cfo:
            return False
        if self._group:
            self._learn(lock)
        lock.jump(start + late - lock.start(lock.next_slot) if late else 0, found)
        return True

    def _timing_step(self, lock: Lock, start: int, number: int, cfo: float, delay: int) -> int:
        """How much later a slot should start, by all of its echoes, if that is enough to matter."""
        # Its mean delay brings the echoes within the meter's reach. The last symbol is not needed.
        samples = self.read(start + delay, start + delay + self._span)
        seen = self._search.meter(samples, np.zeros(1, int), np.array([number]), cfo, 1)
        if not lock.is_timed(Sighting(*(each[0] for each in seen))):
            return 0  # the pilots' spacing aliases a longer step
        steps = self._search.timing_error(seen.profile[0])
        late = delay + int(self._search.lags[len(self._search.lags) // 2 + steps])
        return late * (abs(late) > self.layout.guard_samples / 4)

    def _learn(self, lock: Lock) -> None:
        lock.learn(self._group)
        self._group = []

    def _settle(self) -> None:
        """Pass on the doubtful slots that the likeliest pattern of starts and stops includes."""
        if kept := _likeliest(self._doubtful):
            self._ready += kept
            self._delivered = self._heard = kept[-1].start + self.layout.frame_samples
        self._doubtful = []

    def _look_again(self, end: int, final: bool) -> None:
        """Search the window that ends here, unless it has been, and lock on to anything new."""
        stops = range(end, max(self._searched, end - self._window), -self._look)
        searched, self._searched = self._searched, max(self._searched, end)
        self._suspicion = 0.0
        for stop in reversed(stops):
            begin = max(self.begin, self._delivered, stop - self._look - self._overlap)
            found = self._acquire(begin, stop, final and stop == end)
            lock = found and self._new_lock(found.timing, begin, stop)
            if found and lock and not self._agrees(lock):
                earliest = end - 2 * self._stride - self._overlap
                self._go_to(lock, max(self.begin, self._earliest_start, earliest))
                self._lock, self._heard, self._examined_slot = lock, stop, lock.next_slot - 1
                # Another timing may follow this one within the window.
                self._searched = min(stop, max(found.end, searched + self.waveform.period_samples))
                self._doubtful = []
                return
        self._settle()
        if end - self._heard > _HOLD_WINDOWS * self._window:
            self._lock = None

    def _acquire(self, begin: int, end: int, final: bool) -> Acquisition | None:
        """The first timing that these samples show, in the stream's own count."""
        found = self._search.acquire(self.read(begin, end), final) if begin < end else None
        if not found:
            return None
        timing = Timing(begin + found.timing.origin, found.timing.cfo)
        earlier = self._acquire(begin, begin + found.begin, final=False)
        if earlier and not self._coincide(earlier.timing.origin, timing.origin):
            return earlier
        return Acquisition(timing, begin + found.begin, begin + found.end)

    def _new_lock(self, timing: Timing, begin: int, end: int) -> Lock | None:
        """A lock that has learnt from the window, so that the first slots fare like the rest."""
        guard = self.layout.guard_samples
        for _ in range(2):  # prefixes that are timed roughly give a biased offset
            lock = Lock(self._search, timing, self.run_antennas)
            lock.go_to(begin - 2 * guard)
            starts = self._starts(lock, 2 * self._window_slots, end + guard)
            group = [slot for _, _, slot in self._measure(lock, starts, [])]
            lock.next_slot += len(group)
            if group:
                lock.learn(group)
            if not lock.evidence:
                return None
            timing = Timing(round(lock.origin(lock.next_slot - len(group) / 2)), lock.cfo)
        return lock

    def _agrees(self, lock: Lock) -> bool:
        """Whether the present lock is as good: it has the same timing, offset and level."""
        if self._lock is None or lock.likeness < 0.5 * self._lock.likeness:
            return False
        origins = (each.origin(each.next_slot) for each in (lock, self._lock))
        return self._coincide(*origins) and abs(lock.cfo - self._lock.cfo) < 0.05

    def _coincide(self, origin: float, other: float) -> bool:
        apart = math.remainder(origin - other, self._schedule.cycle_samples)
        return abs(apart) < self.layout.guard_samples / 4
