"""Load shedding when a live source outruns the receiver: turbo iterations first, then frames."""

import threading
import time
from collections.abc import Collection

MAX_DELAY_S = 0.25
MAX_ROUNDS = 50


class LoadShedder:
    """Decides what work to skip by how long ago its samples arrived, and counts what is lost.

    Arrival times are by `time.monotonic`. An item without one is never late.

    Attributes:
        hurried_frames: those that were denied a turbo iteration.
        dropped_frames: those that were found, but not decoded.
        dropped_samples: those that were not even searched.
        broken_samples: those that were NaN, infinite or absurd, or lay close between such.
        broken_frames: those without a CRC that had evidently lost samples.
        orphaned_frames: those that were lost with a worker.
    """

    def __init__(self, max_delay_s: float = MAX_DELAY_S) -> None:
        self.max_delay_s = max_delay_s
        self.hurried_frames = self.dropped_frames = self.dropped_samples = 0
        self.broken_samples = self.broken_frames = self.orphaned_frames = 0
        self._catching_up = False
        self._lock = threading.Lock()

    def allows_round(self, arrived_s: float | None, frames: int) -> bool:
        """Whether a turbo iteration may run: the delay is within a quarter of `max_delay_s`."""
        late = self._is_late(arrived_s, 1 / 4)
        with self._lock:
            self.hurried_frames += late * frames
        return not late

    def allows_frames(self, arrived_s: Collection[float] | None) -> bool:
        """Whether to decode a batch: the delay of its newest frame is within `max_delay_s`."""
        if not arrived_s:
            return True
        late = self._is_late(max(arrived_s), 1)
        frames = len(arrived_s)
        with self._lock:
            self.dropped_frames += late * frames
        return not late

    def allows_samples(self, arrived_s: float | None, samples: int) -> bool:
        """Whether to search these samples for frames.

        Skipping starts at a delay of 3/4 of `max_delay_s`, and goes on until it is down to 1/8.
        """
        # Catch up well once started, or what is kept would be too short to hold whole frames.
        self._catching_up = self._is_late(arrived_s, 1 / 8 if self._catching_up else 3 / 4)
        self.dropped_samples += self._catching_up * samples
        return not self._catching_up

    def _is_late(self, arrived_s: float | None, share: float) -> bool:
        return arrived_s is not None and time.monotonic() - arrived_s > share * self.max_delay_s
