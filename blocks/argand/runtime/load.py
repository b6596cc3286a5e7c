"""Load shedding when a live source outruns the receiver: turbo iterations first, then frames."""

import threading
import time
from collections.abc import Callable, Collection

import numpy as np

from argand.runtime.losses import Loss

MAX_DELAY_S = 0.25
MAX_ROUNDS = 50
_PROMISE_DECADES = (-3, -1)


class LoadShedder:
    """Decides what work to skip by how long ago its samples arrived, and counts what is lost.

    Arrival times are by `time.monotonic`. An item without one is never late.

    Attributes:
        delay_s: that of the last batch of frames, when its turn came.
        hurried_frames: those that were denied a turbo iteration.
        dropped_frames: those that were found, but not decoded.
        dropped_samples: those that were not even searched.
        broken_samples: those that were NaN, infinite or absurd, or lay close between such.
        broken_frames: those without a CRC that had evidently lost samples.
        orphaned_frames: those that were lost with a worker.
        watchers: those that `tell` tells.
        doubters: those to be given the samples of frames that a fan-out's workers doubt.
    """

    def __init__(self, max_delay_s: float = MAX_DELAY_S) -> None:
        self.max_delay_s = max_delay_s
        self.hurried_frames = self.dropped_frames = self.dropped_samples = 0
        self.broken_samples = self.broken_frames = self.orphaned_frames = 0
        self.watchers: list[Callable[[Loss], None]] = []
        self.doubters: list[Callable[[list[int]], None]] = []
        self.delay_s = 0.0
        self._catching_up = False
        self._lock = threading.Lock()

    def tell(self, loss: Loss) -> None:
        """Say where samples or a frame were given up, if no later block could see that."""
        for watcher in self.watchers:
            watcher(loss)

    def allows_round(self, arrived_s: float | None, promise: np.ndarray) -> np.ndarray:
        """Which frames may take another pass, given each one's promise; see `iterations.Allow`.

        All may until the delay is 1/8 of `max_delay_s`, and none from 1/2. In between, the promise
        that is asked for rises, so the delay settles where there is time for the best frames.
        """
        shares = np.interp(np.log10(promise.clip(1e-9)), _PROMISE_DECADES, (1 / 8, 1 / 2))
        allowed = self._delay_share(arrived_s) <= shares
        with self._lock:
            self.hurried_frames += len(allowed) - int(allowed.sum())
        return allowed

    def allows_frames(self, arrived_s: Collection[float] | None) -> bool:
        """Whether to decode a batch: the delay of its newest frame is within `max_delay_s`."""
        if not arrived_s:
            return True
        self.delay_s = time.monotonic() - max(arrived_s)
        late = self.delay_s > self.max_delay_s
        frames = len(arrived_s)
        with self._lock:
            self.dropped_frames += late * frames
        return not late

    def allows_samples(self, arrived_s: float | None, samples: int) -> bool:
        """Whether to search these samples for frames.

        Skipping starts at a delay of 3/4 of `max_delay_s`, and goes on until it is down to 1/8.
        """
        # Catch up well once started, or what is kept would be too short to hold whole frames.
        self._catching_up = self._delay_share(arrived_s) > (1 / 8 if self._catching_up else 3 / 4)
        self.dropped_samples += self._catching_up * samples
        return not self._catching_up

    def _delay_share(self, arrived_s: float | None) -> float:
        """The time since an arrival, as a share of `max_delay_s`."""
        return 0.0 if arrived_s is None else (time.monotonic() - arrived_s) / self.max_delay_s
