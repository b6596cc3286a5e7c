"""When the slots of a schedule start, on a clock that drifts against ours."""

import math
from collections.abc import Sequence

import numpy as np

from argand.phy.ofdm.offsets import likely_ppm
from argand.waveform.layout import Schedule

GROUP_SLOTS = 16  # a lock learns after this many, however they were batched
DRIFT_GROUPS = 8
_MOST_PPM = 150.0


class SlotClock:
    """Slots are counted from the sample `origin`.

    Attributes:
        drift_ppm: how much faster than ours the transmitter's clock runs.
    """

    def __init__(self, schedule: Schedule, origin: float) -> None:
        self.schedule = schedule
        self._period = schedule.cycle_samples / len(schedule.starts)
        self._anchor = 0.0  # a slot
        self._origin = float(origin)  # as of that slot
        self.next_slot = 0
        self.drift_ppm = 0.0

    def origin(self, slot: float) -> float:
        """The sample that the schedule counts from, as drift has moved it by this slot."""
        return self._origin - 1e-6 * self.drift_ppm * self._period * (slot - self._anchor)

    def start(self, slot: int) -> int:
        """The sample at which this slot is expected to start."""
        return round(self.origin(slot)) + self.schedule.start(slot)

    def go_to(self, sample: int) -> None:
        """Make the first slot from `sample` on the next one."""
        rough = (sample - self._origin) / self._period
        self.next_slot = math.floor((sample - self.origin(rough)) / self._period) - 1
        while self.start(self.next_slot) < sample:
            self.next_slot += 1

    def move(self, slot: float, samples: float) -> None:
        """Expect all slots so much later, and let a new drift count from this one."""
        self._origin, self._anchor = self.origin(slot) + samples, slot

    def fit_drift(self, arrivals: Sequence[np.ndarray]) -> None:
        """Parallel lines through each transmitter's recent [(slot, origin), arrival]."""
        centred = [each - each.mean(1, keepdims=True) for each in arrivals]
        slots, origins = np.concatenate(centred, 1)
        freedom = len(slots) - len(arrivals) - 1
        if freedom > 2 and (spread := slots @ slots):
            late_ppm = origins * (1e6 / self._period)
            slope = slots @ late_ppm / spread
            variance = abs(late_ppm @ late_ppm / spread - slope**2) / freedom
            self.drift_ppm = min(
                max(likely_ppm(-float(slope), variance + 1e-6), -_MOST_PPM), _MOST_PPM
            )
