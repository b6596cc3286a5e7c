"""Comparing what a receiver decided with what was sent."""

from collections.abc import Callable, Iterable

import numpy as np

from argand.stream import Block, Symbols
from argand.waveform import Waveform


class ErrorCounter(Block):
    """Counts errors in `Symbols`, for a stream with one frame every `period_samples`.

    Attributes:
        kept: the soft symbols of the first `keep_frames` frames, for plots.
    """

    def __init__(
        self,
        waveform: Waveform,
        payload: Callable[[int], bytes],
        period_samples: int,
        keep_frames: int = 0,
    ) -> None:
        self._waveform = waveform
        self._payload = payload
        self._period = period_samples
        self._keep_frames = keep_frames
        self.frames = self.symbols = self.symbol_errors = 0
        self.kept: list[np.ndarray] = []

    @property
    def symbol_error_rate(self) -> float:
        return self.symbol_errors / max(1, self.symbols)

    def process(self, item: Symbols) -> Iterable[None]:
        for values, sample in zip(item.values, item.sample, strict=True):
            frame = round(sample / self._period)
            sent = self._waveform.encode([self._payload(frame)], frame)[0]
            self.frames += 1
            self.symbols += sent.size
            self.symbol_errors += int((self._waveform.nearest(values) != sent).sum())
            if len(self.kept) < self._keep_frames:
                self.kept.append(values)
        return ()
