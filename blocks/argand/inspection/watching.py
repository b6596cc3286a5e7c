"""The block that says why nothing decodes. It costs nothing once something has."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from argand.stream import Block, Packet, Samples, Source
from argand.waveform import Waveform

_FIRST_WAIT_S = 5.0
_QUARTER_FRAMES = 6
_QUARTER_SAMPLES = 2**15
_QUARTER_VALUES = 2**20


class _Excerpt(NamedTuple):
    level: float
    pieces: Sequence[np.ndarray]


_NO_EXCERPT = _Excerpt(-1.0, ())


class Watch(Block):
    """Keeps the strongest excerpt of the samples, and logs a diagnosis if no packet decodes.

    A recording is diagnosed at its end, and a live stream at growing intervals too.

    Args:
        explainers: of blocks that know better than a trial on the excerpt could.
    """

    inline = True

    def __init__(
        self,
        waveform: Waveform,
        source: Source,
        offset_hz: float | None,
        explainers: Sequence[Callable[[], str]] = (),
    ) -> None:
        self._explainers = explainers
        self._waveform = waveform
        self._source = source
        self._offset_hz = offset_hz
        self._quarters: deque[list[np.ndarray]] = deque([[]], maxlen=4)
        self._levels: deque[float] = deque([0.0], maxlen=4)
        self._best = _NO_EXCERPT
        self._filled = 0
        self._said = ""
        self._decoded = False
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._wait, daemon=True)

    def see_samples(self, item: Samples) -> None:
        """Slide a window over the samples, a quarter at a time, and keep the strongest."""
        if self._decoded:
            self._quarters.clear()
            self._best = _NO_EXCERPT
            return
        self._facts = replace(item, values=item.values[:0].copy(), first_sample=0)
        values = item.values
        ratio = (
            item.sample_rate_hz or self._waveform.sample_rate_hz
        ) / self._waveform.sample_rate_hz
        period = round(ratio * self._waveform.period_samples)
        wanted = max(_QUARTER_FRAMES * period, _QUARTER_SAMPLES)
        size = max(min(wanted, _QUARTER_VALUES // values.shape[1]), period)
        with self._lock:
            while len(values):
                if self._filled >= size:
                    self._quarters.append([])
                    self._levels.append(0.0)
                    self._filled = 0
                piece = values[: size - self._filled]
                values = values[size - self._filled :]
                self._quarters[-1].append(piece)
                self._levels[-1] += float(np.nan_to_num(abs(piece[::64])).sum(dtype=float))
                self._filled += len(piece)
                # Strength at the start counts a little more, so that a lone frame is held whole.
                if (level := sum(self._levels) + 0.1 * self._levels[0]) >= self._best.level:
                    pieces = [part for quarter in self._quarters for part in quarter]
                    self._best = _Excerpt(level, pieces)

    def process(self, item: list[Packet]) -> Iterable[None]:
        self._decoded = self._decoded or any(packet.is_delivered for packet in item)
        return ()

    def start(self) -> None:
        """Begin the periodic diagnosis, if the source is live."""
        if self._source.live:
            self._thread.start()

    def close(self, failed: bool = False) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def conclude(self) -> None:
        """Diagnose the kept excerpt unless something has decoded. Log the cause if it is new."""
        from argand.inspection.diagnosis import diagnose

        with self._lock:
            pieces = self._best.pieces
            self._best = _NO_EXCERPT
        if self._decoded or (self._said and not pieces):
            return
        text = self._source.silence
        if pieces:
            excerpt = replace(self._facts, values=np.concatenate(pieces), arrived_s=None)
            explain = next(iter(self._explainers), None)
            text = diagnose(self._waveform, excerpt, self._offset_hz, self._source.live, explain)
        if (cause := text.partition(":")[0]) != self._said and not self._decoded:
            logging.getLogger("argand").warning("nothing decodes. %s", text[0].upper() + text[1:])
            self._said = cause

    def _wait(self) -> None:
        wait_s = _FIRST_WAIT_S
        while not self._ended.wait(wait_s) and not self._decoded:
            self.conclude()
            wait_s = min(2 * wait_s, 60)
