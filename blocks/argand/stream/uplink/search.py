"""Acquiring a cell: its timing, its carrier offset and its place in the log, from pilots alone.

Grants are tried as probes, and each peak is then weighed on all the slots around it. The first
that decodes a block is taken. If none does, as with HARQ alone, the one that explains most is.
"""

import math
from collections.abc import Iterator
from itertools import chain, islice, product
from typing import NamedTuple

import numpy as np

from argand.phy.turbo import Receiver
from argand.stream.frontend.buffer import SampleBuffer
from argand.stream.uplink.lock import CellLock
from argand.stream.uplink.probes import SCAN_SUBCARRIERS, Peak, Spectrum, probe_key
from argand.stream.uplink.rivals import Rivals
from argand.stream.uplink.slots import Slot, SlotMeter
from argand.waveform.nr.pusch import Pusch

_LEAST_NATS, _WORTH_NATS = 40.0, 10.0  # to lock without a block, and to look closer
_LEAST_USED_SHARE = 0.4  # of the grants, for that too: among many, some match by chance
_ALIAS_SHARE = 0.3  # of the best peak's nats on its first slots; one with less is let go
_FIRST_RIVALS, _FIRST_SLOTS = 256, 3
_MOST_RIVALS = 2**17  # over twenty minutes of log
_THOROUGH_PROBES, _THOROUGH_FAR_PROBES = 32, 4
_QUICK_PROBES = 4
_THOROUGH_PEAKS, _QUICK_PEAKS = 128, 6
_THOROUGH_EVERY = 256  # searches, after ever rarer ones at the start
_RISE, _LEVEL_MEMORY = 1.1, 0.999  # of the strongest symbols' amplitude, from window to window


class _Candidate(NamedTuple):
    lock: CellLock
    peak: Peak
    probe: Pusch
    untried_shifts: np.ndarray


class CellSearch:
    """Searches one radio frame at a time.

    Attributes:
        window_samples: how much that is. The frames either side of it are read too.
    """

    def __init__(self, meter: SlotMeter, receiver: Receiver) -> None:
        assert meter.cell.schedule
        self._meter, self._receiver, self._cell = meter, receiver, meter.cell
        self._schedule = meter.cell.schedule
        self.window_samples = self._schedule.cycle_samples
        reach = self._cell.max_cfo_hz / self._cell.spacing_hz
        scans = math.ceil(reach / SCAN_SUBCARRIERS - 0.5)
        self._far = sorted(SCAN_SUBCARRIERS * np.arange(-scans, scans + 1), key=abs)
        self._rng = np.random.default_rng(0)
        self._cfo, self._failures, self._jobs = 0.0, 0, 0
        self._level, self._since_rise = 0.0, 0
        self._most_first_nats = 0.0
        self._has_seen_pilots = False

    def search(
        self, buffer: SampleBuffer, begin: int, expected: int, is_hurried: bool, is_new: bool = True
    ) -> CellLock | None:
        """Look for slots that start in a window from `begin`.

        Args:
            expected: the log's likeliest slot there.
            is_hurried: the source cannot wait, so the effort is spread over many windows.
            is_new: there is no lock to fall back on.
        """
        layout = self._cell.layout
        first = begin - layout.guard_samples
        samples = buffer.read(first, begin + self.window_samples + layout.frame_samples)
        if not (len(self._cell.log.index().slots) and samples[::7].any()):
            return None
        is_due = self._is_due(samples) and (is_new or self._failures > 1)
        spectrum = Spectrum(self._cell, samples, first)
        lock = self._best(buffer, begin, expected, spectrum, is_due and not is_hurried, is_hurried)
        if lock and is_new and not (lock.rivals.is_confirmed or is_hurried):
            # It may be an alias of a signal that is far off in frequency, or has only just begun.
            spectrum = Spectrum(
                self._cell, buffer.read(first, begin + 2 * self.window_samples), first
            )
            lock = self._best(buffer, begin, expected, spectrum, True, is_hurried)
        if lock:
            self._cfo, self._has_seen_pilots = lock.cfo, True
            self._failures *= not lock.rivals.is_confirmed
        return lock

    def _is_due(self, samples: np.ndarray) -> bool:
        """Whether to search thoroughly: ever more rarely, and when a signal seems to begin."""
        self._failures += 1
        size = self._cell.layout.fft_size
        some = abs(
            samples[: len(samples) // size * size].reshape(-1, size, samples.shape[1])[:, ::4]
        )
        level = float(np.convolve(some.mean((1, 2)), np.ones(4)).max())
        self._since_rise = 0 if level > _RISE * self._level else self._since_rise + 1
        self._level = max(level, _LEVEL_MEMORY * self._level)
        is_routine = self._failures.bit_count() == 1 or not self._failures % _THOROUGH_EVERY
        return is_routine or self._since_rise < 2

    def _best(
        self,
        buffer: SampleBuffer,
        begin: int,
        expected: int,
        spectrum: Spectrum,
        is_thorough: bool,
        is_hurried: bool,
    ) -> CellLock | None:
        """The first lock that is confirmed, or else the likeliest."""
        tried: list[_Candidate] = []
        scans = self._scans(expected, is_thorough, is_hurried)
        peaks = ((peak, probe) for probe, centre in scans for peak in spectrum.scan(probe, centre))
        self._most_first_nats, read_for = 0.0, None
        for peak, probe in peaks:
            if len(tried) == (_THOROUGH_PEAKS if is_thorough else _QUICK_PEAKS):
                break
            if any(self._is_same(peak, probe, other.peak, other.probe) for other in tried):
                continue
            shifts = self._shifts(peak, probe, begin, expected)
            lock = self._weighed(buffer, begin, peak, probe, shifts[:_FIRST_RIVALS])
            tried.append(_Candidate(lock, peak, probe, shifts[_FIRST_RIVALS:_MOST_RIVALS]))
            # The first clear peak is seldom an alias: more likely, its frame is further on.
            if is_thorough and not read_for and lock.rivals.nats > _LEAST_NATS:
                self._through_the_log(buffer, begin, read_for := tried[-1])
            if lock.rivals.is_confirmed:
                return lock
        if not tried:
            return None
        likeliest = max(tried, key=lambda each: each.lock.rivals.nats)
        best = likeliest.lock
        if is_thorough and likeliest is not read_for and best.rivals.nats > _WORTH_NATS:
            self._through_the_log(buffer, begin, likeliest)
        has_pilots = best.rivals.nats > _LEAST_NATS and best.rivals.used_share > _LEAST_USED_SHARE
        self._has_seen_pilots |= has_pilots
        is_likely = has_pilots and not best.rivals.is_refuted
        return best if best.rivals.is_confirmed or is_likely else None

    def explain(self) -> str:
        """Why nothing decodes, as far as the searches tell, in the form "cause: advice"."""
        log = self._cell.log
        if not len(log.index().slots):
            return f"no grants: none has come from {log.name}; check that a PUB socket binds there"
        if self._has_seen_pilots:
            return (
                "wrong grants or a weak signal: the cell's pilots are found, but its blocks fail; "
                "check that the log is of this very time, then resource_blocks, "
                "data_scrambling_id, "
                "frequency_shift_7p5khz, the grants' other keys, and the SNR"
            )
        return (
            "no pilots: no grant's are found; check cell_id, resource_blocks, the dmrs keys, both "
            "frequencies and the sample rate, and that the grants are of this cell"
        )

    def _scans(
        self, expected: int, is_thorough: bool, is_hurried: bool
    ) -> Iterator[tuple[Pusch, float]]:
        """Probes and carrier offsets: first near the last one known, and then all others."""
        if is_thorough:
            probes = self._probes(expected, _THOROUGH_PROBES)
            far = product(probes[:_THOROUGH_FAR_PROBES], self._far)
            near = [*product(probes, [self._cfo])]
            return chain(near[: 2 * _THOROUGH_FAR_PROBES], far, near[2 * _THOROUGH_FAR_PROBES :])
        self._jobs += 1
        probes = self._probes(expected, _QUICK_PROBES)
        turn, place = divmod(self._jobs, len(self._far))
        far_scan = [(probe, self._far[place]) for probe in probes[turn % max(len(probes), 1) :][:1]]
        return chain(product(probes[: 2 if is_hurried else None], [self._cfo]), far_scan)

    def _probes(self, expected: int, count: int) -> list[Pusch]:
        """By turns, the grants nearest to the slot that is expected, and any of the log's."""
        slots = self._cell.log.index().slots
        place = int(slots.searchsorted(expected))
        nearest = np.r_[slots[place:][: 2 * count], slots[:place][::-1][: 2 * count]]
        anywhere = self._rng.choice(slots, len(nearest), replace=False)
        probes: dict[tuple, Pusch] = {}
        for slot in np.c_[nearest, anywhere].ravel().tolist():
            for pusch in sorted(self._cell.puschs(slot), key=lambda each: -each.grant.rb_count):
                probes.setdefault(probe_key(pusch), pusch)
            if len(probes) >= count:
                break
        return [*islice(probes.values(), count)]

    def _step(self, probe: Pusch) -> int:
        """The slots after which a probe's pilots are the same, as are the prefixes."""
        slots = self._cell.carrier.slots
        return slots if probe.pilots.papr_group is None else max(1, slots // 20)

    def _origin(self, peak: Peak, probe: Pusch) -> int:
        return peak.start - self._schedule.start(probe.grant.slot)

    def _is_same(self, peak: Peak, probe: Pusch, other: Peak, its_probe: Pusch) -> bool:
        period = self._schedule.start(self._step(its_probe)) - self._schedule.start(0)
        apart = math.remainder(self._origin(peak, probe) - self._origin(other, its_probe), period)
        return abs(apart) < self._cell.layout.guard_samples / 2 and abs(peak.cfo - other.cfo) < 0.1

    def _shifts(self, peak: Peak, probe: Pusch, begin: int, expected: int) -> np.ndarray:
        """All that put any grant near the peak, from the likeliest on."""
        slots = self._cell.carrier.slots
        frames = np.unique(np.unique(self._cell.log.index().slots // slots)[:, None] + range(-2, 3))
        shifts = (slots * frames[:, None] + range(0, slots, self._step(probe))).ravel()
        at_begin = (begin - self._origin(peak, probe)) / self._cell.period_samples
        return shifts[abs(shifts + at_begin - expected).argsort(kind="stable")]

    def _weighed(
        self, buffer: SampleBuffer, begin: int, peak: Peak, probe: Pusch, shifts: np.ndarray
    ) -> CellLock:
        """A peak's lock. A few slots often decode a block, and so spare most rivals the rest."""
        for most_slots in (_FIRST_SLOTS, None):
            rivals = Rivals(self._meter, self._receiver, shifts)
            lock = CellLock(self._meter, self._origin(peak, probe), peak.cfo, rivals)
            slots = self._slots(buffer, begin, lock, probe, most_slots)
            rivals.weigh(slots, least_merit=math.inf)
            if most_slots:
                self._most_first_nats = max(self._most_first_nats, rivals.nats)
                if rivals.nats < _ALIAS_SHARE * self._most_first_nats - _LEAST_NATS:
                    return lock
            if rivals.nats < _WORTH_NATS:
                continue
            for _ in range(2):
                lock.learn([rivals.granted(slot, rivals.leader) for slot in slots], afresh=True)
                slots = self._slots(buffer, begin, lock, probe, most_slots)
            rivals.shifts = shifts[np.isin(shifts, rivals.shifts)]
            rivals.weigh(slots)
            if rivals.is_confirmed:
                break
        if most_slots:
            rivals.weigh(self._slots(buffer, begin, lock, probe))
        return lock

    def _slots(
        self,
        buffer: SampleBuffer,
        begin: int,
        lock: CellLock,
        probe: Pusch,
        most: int | None = None,
    ) -> list[Slot]:
        """The whole ones around the window, from the peak's outwards."""
        layout = self._cell.layout
        lock.go_to(max(begin - self.window_samples, buffer.begin - layout.guard_samples))
        end = min(begin + 2 * self.window_samples, buffer.end + layout.guard_samples)
        ordinals = range(lock.next_slot, lock.next_slot + 3 * self._cell.carrier.slots + 1)
        whole = [n for n in ordinals if lock.start(n) + layout.span_samples <= end]
        whole.sort(key=lambda n: abs(n - probe.grant.slot))
        return [lock.slot(buffer, n) for n in whole[:most]]

    def _through_the_log(self, buffer: SampleBuffer, begin: int, candidate: _Candidate) -> None:
        """Try the rest of a long log on a lock's timing, until blocks decode."""
        lock, _, probe, shifts = candidate
        if lock.rivals.is_confirmed or not len(shifts):
            return
        slots, best_merit = self._slots(buffer, begin, lock, probe), -math.inf
        for first in range(0, len(shifts), _FIRST_RIVALS):
            rivals = Rivals(self._meter, self._receiver, shifts[first : first + _FIRST_RIVALS])
            rivals.weigh(slots[:_FIRST_SLOTS], best_merit)
            if rivals.is_confirmed or rivals.merit > best_merit:
                best_merit = max(best_merit, rivals.merit)
                rivals.weigh(slots)
                if rivals.is_confirmed or rivals.merit > lock.rivals.merit:
                    lock.rivals = rivals
            if lock.rivals.is_confirmed:
                break
