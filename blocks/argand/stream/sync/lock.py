"""What a slot synchroniser knows of its signal's timing and offset, and how it learns more."""

import cmath
import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from argand.phy.ofdm.offsets import likely_ppm
from argand.phy.sync.slots import Measurement, SlotSearch, Timing

GROUP_SLOTS = 16  # a lock learns after this many, however they were batched
_DRIFT_GROUPS = 8
_MOST_PPM = 150.0


class Lock:
    """Slots count from the timing's origin.

    Attributes:
        drift_ppm: how much faster than ours the transmitter's clock runs.
        evidence, likeness: running means over slots with signal, of pilots and of prefixes.
    """

    def __init__(self, search: SlotSearch, timing: Timing) -> None:
        self._search, self._schedule, self.cfo = search, search.schedule, timing.cfo
        self._period = search.period / search.period_slots
        self._anchor, self._origin = 0.0, float(timing.origin)  # a slot, and the origin as of then
        self.next_slot, self.drift_ppm, self.evidence, self.likeness = 0, 0.0, 0.0, 0.0
        self._prefix, self._profile = 0j, np.zeros(1)
        self._seen: deque[np.ndarray] = deque(maxlen=_DRIFT_GROUPS)

    def origin(self, slot: float) -> float:
        return self._origin - 1e-6 * self.drift_ppm * self._period * (slot - self._anchor)

    def start(self, slot: int) -> int:
        return round(self.origin(slot)) + self._schedule.start(slot)

    def go_to(self, sample: int) -> None:
        """Make the first slot from `sample` on the next one."""
        rough = (sample - self._origin) / self._period
        self.next_slot = math.floor((sample - self.origin(rough)) / self._period) - 1
        while self.start(self.next_slot) < sample:
            self.next_slot += 1

    def learn(self, group: Sequence[Measurement]) -> None:
        """Move towards what the slots just before `next_slot` show, where they have signal."""
        _, evidence, prefix, delay, profiles = map(np.concatenate, zip(*group, strict=True))
        present = np.flatnonzero(evidence > min(4, 0.5 * max(self.evidence, evidence.mean())))
        if not len(present):
            return
        # Slowly, so that a jump is still plain when the search for it starts.
        rate = 0.3 * len(present) / GROUP_SLOTS if self.evidence else 1.0
        self.evidence += rate * (evidence[present].mean() - self.evidence)
        likeness = abs(prefix[present]).mean()
        self.likeness += rate / (4 if self.likeness else 1) * (likeness - self.likeness)
        self._prefix = 0.7 * self._prefix + complex(prefix[present].sum())
        fraction = cmath.phase(self._prefix) / (2 * math.pi)
        self.cfo = fraction + round(self.cfo - fraction)

        slots = self.next_slot - len(evidence) + present
        origins = [round(self.origin(slot)) for slot in slots.tolist()]
        self._seen.append(np.array([slots, origins + delay[present]]))
        profile = 0.5 * self._profile + (evidence[:, None] * profiles)[present].sum(0)
        steps, middle = self._search.timing_error(profile), float(slots.mean())
        self._profile = profile.take(np.arange(len(profile)) + steps, mode="clip")
        moved = int(self._search.lags[len(profile) // 2 + steps])
        self._anchor, self._origin = middle, self.origin(middle) + moved
        self._fit_drift()

    def _fit_drift(self) -> None:
        """A straight line through the times at which recent slots came."""
        seen = np.concatenate(self._seen, 1)
        slots, origins = seen - seen.mean(1, keepdims=True)
        if len(slots) > 4 and (spread := slots @ slots):
            late_ppm = origins * (1e6 / self._period)
            slope = slots @ late_ppm / spread
            variance = abs(late_ppm @ late_ppm / spread - slope**2) / (len(slots) - 2)
            self.drift_ppm = min(
                max(likely_ppm(-float(slope), variance + 1e-6), -_MOST_PPM), _MOST_PPM
            )
