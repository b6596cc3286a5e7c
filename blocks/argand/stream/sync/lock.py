"""What a slot synchroniser knows of its signal's timing and offset, and how it learns more."""

import cmath
import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from argand.phy.ofdm.offsets import likely_ppm
from argand.phy.sync.slot_meter import Measurement
from argand.phy.sync.slots import SlotSearch, Timing

GROUP_SLOTS = 16  # a lock learns after this many, however they were batched
_DRIFT_GROUPS = 8
_MOST_PPM = 150.0


class Lock:
    """Tracks the timing, carrier offset and clock drift of a signal that has been acquired.

    Slots are counted from the timing's origin.

    Attributes:
        cfo: the carrier offset, in subcarriers.
        drift_ppm: how much faster than ours the transmitter's clock runs.
        evidence, likeness: running means, over slots with signal, of the pilots' evidence and of
            the magnitude of the prefix correlation.
    """

    def __init__(self, search: SlotSearch, timing: Timing) -> None:
        self._search = search
        self._schedule = search.schedule
        self.cfo = timing.cfo
        self._period = search.period / search.period_slots
        self._anchor = 0.0  # a slot
        self._origin = float(timing.origin)  # as of that slot
        self.next_slot = 0
        self.drift_ppm = 0.0
        self.evidence = 0.0
        self.likeness = 0.0
        self._prefix = 0j
        self._profile = np.zeros(1)
        self._seen: deque[np.ndarray] = deque(maxlen=_DRIFT_GROUPS)

    def origin(self, slot: float) -> float:
        """The sample that the schedule counts from, as drift has moved it by this slot."""
        return self._origin - 1e-6 * self.drift_ppm * self._period * (slot - self._anchor)

    def start(self, slot: int) -> int:
        """The sample at which this slot is expected to start."""
        return round(self.origin(slot)) + self._schedule.start(slot)

    def go_to(self, sample: int) -> None:
        """Make the first slot from `sample` on the next one."""
        rough = (sample - self._origin) / self._period
        self.next_slot = math.floor((sample - self.origin(rough)) / self._period) - 1
        while self.start(self.next_slot) < sample:
            self.next_slot += 1

    def learn(self, group: Sequence[Measurement]) -> None:
        """Move towards what the slots just before `next_slot` show, where they have signal."""
        evidence, prefix, delay, profiles = map(np.concatenate, zip(*group, strict=True))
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
        steps = self._search.timing_error(profile)
        middle = float(slots.mean())
        self._profile = profile.take(np.arange(len(profile)) + steps, mode="clip")
        moved = int(self._search.lags[len(profile) // 2 + steps])
        self._origin = self.origin(middle) + moved
        self._anchor = middle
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
