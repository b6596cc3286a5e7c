"""What is known of a cell's timing and carrier offset, which lie in the middle of its users'."""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from argand.stream.frontend.buffer import SampleBuffer
from argand.stream.sync.clock import DRIFT_GROUPS, SlotClock
from argand.stream.uplink.rivals import Rivals
from argand.stream.uplink.slots import GrantedSlot, Prefixes, Sighting, Slot, SlotMeter

_GAIN = 0.5
_SURE_SIGMAS = 7.0
_SHARE_GAIN, _LEAST_PLAIN_SHARE = 0.2, 0.5
_TRUSTED_SLOTS, _TRUST_CYCLE_SLOTS = 200, 300
_PREFIX_MEMORY, _LOST_PREFIXES = 0.8, 0.3
_CFO_SPREAD = 0.01  # subcarriers; how far apart users are taken to be


class CellLock(SlotClock):
    """`cfo` is in subcarriers, and `rivals` place its slots in the log."""

    def __init__(self, meter: SlotMeter, origin: int, cfo: float, rivals: Rivals) -> None:
        assert meter.cell.schedule
        super().__init__(meter.cell.schedule, origin)
        self._meter, self.cfo, self.rivals = meter, cfo, rivals
        self._prefixes, self._plain_share = Prefixes(0j, 0.0), 1.0
        self._unconfirmed = 0  # slots
        self._arrivals: deque[dict[int, list[tuple[int, float]]]] = deque(maxlen=DRIFT_GROUPS)

    def slot(self, buffer: SampleBuffer, ordinal: int) -> Slot:
        """Demodulate one."""
        return self._meter.slot(buffer, ordinal, self.start(ordinal), self.cfo, self.drift_ppm)

    def is_borne_out(self, granted: GrantedSlot, ends_doubt: bool) -> bool:
        """Whether the next slot shows the lock to be right. Until a block decodes, most must.

        Args:
            ends_doubt: the slot before it did not, so it must be past any chance.
        """
        plain = [sighting.is_plain for sighting in granted.sightings]
        self._plain_share += _SHARE_GAIN * (fmean(plain) - self._plain_share)
        self._unconfirmed = 0 if self.rivals.is_confirmed else self._unconfirmed + 1
        # Pilots alone may be an alias, so now and then a lock that decodes is looked for.
        is_trusted = self._unconfirmed % _TRUST_CYCLE_SLOTS < _TRUSTED_SLOTS
        is_likely = not self._unconfirmed or (is_trusted and self._plain_share > _LEAST_PLAIN_SHARE)
        is_sure = max(sighting.sigmas for sighting in granted.sightings) > _SURE_SIGMAS
        return (is_sure if ends_doubt else any(plain)) and is_likely and not self.rivals.is_refuted

    def learn(self, group: Sequence[GrantedSlot], afresh: bool = False) -> None:
        """Move towards what some slots show, or all the way if it is to learn `afresh`."""
        seen = [
            (granted.slot, pusch.grant.rnti, sighting)
            for granted in group
            for pusch, sighting in zip(granted.puschs, granted.sightings, strict=True)
            if sighting.is_plain
        ]
        if not seen:
            return
        if afresh:
            self._prefixes = Prefixes(0j, 0.0)
            self._arrivals.clear()
        self._learn_offset(seen, 1 if afresh else _GAIN)
        self._learn_timing(seen, 1 if afresh else _GAIN)

    def _learn_offset(self, seen: list[tuple[Slot, int, Sighting]], gain: float) -> None:
        """Pilots are exact, but alias. Prefixes say which alias it is."""
        old = self._prefixes
        by_slot = {slot.ordinal: slot.prefixes for slot, _, _ in seen}
        parts = [*by_slot.values(), old._replace(samples=_PREFIX_MEMORY * old.samples)]
        # Pilots look the same half a symbol away, but prefixes do not.
        if max(abs(part.likeness) for part in by_slot.values()) < _LOST_PREFIXES * abs(
            old.likeness
        ):
            self.rivals.is_confirmed, self._unconfirmed = False, _TRUSTED_SLOTS
        samples = sum(part.samples for part in parts)
        likeness = sum(part.likeness * part.samples for part in parts) / samples
        self._prefixes = Prefixes(likeness, samples)
        centre = self.cfo + self._prefixes.offset_from(self.cfo)
        moves = weights = 0.0
        for slot, _, sighting in seen:
            offset, error = sighting.offset_near(centre - slot.cfo)
            weight = 1 / (error**2 + _CFO_SPREAD**2)
            moves, weights = moves + weight * (slot.cfo + offset - centre), weights + weight
        self.cfo = centre + (gain * moves / weights if weights else 0.0)

    def _learn_timing(self, seen: list[tuple[Slot, int, Sighting]], gain: float) -> None:
        """Each user has a delay of its own, so only its own arrivals show the drift."""
        arrivals = defaultdict(list)
        for slot, rnti, sighting in seen:
            origin = slot.start + sighting.delay - self.schedule.start(slot.ordinal)
            arrivals[rnti].append((slot.ordinal, origin))
        lateness = [
            fmean(origin - self.origin(ordinal) for ordinal, origin in each)
            for each in arrivals.values()
        ]
        middle = fmean(slot.ordinal for slot, _, _ in seen)
        self.move(middle, gain * (min(lateness) + max(lateness)) / 2)
        self._arrivals.append(arrivals)
        by_user = [
            [p for group in self._arrivals for p in group.get(rnti, ())] for rnti in arrivals
        ]
        self.fit_drift([np.array(points).T for points in by_user])
