"""The block that turns payloads into samples."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from argand.errors import check_range
from argand.runtime.block import Block
from argand.runtime.items import Samples
from argand.waveform import Waveform


class Transmitter(Block):
    """Lists of payloads -> `Samples`: a numbered frame for each, then `gap_samples` of silence.

    Attributes:
        is_regular: frames start `period_samples` apart, even if their payloads make them shorter.
    """

    is_regular = False

    def __init__(self, waveform: Waveform, gap_samples: int | None = None) -> None:
        self.waveform = waveform
        self.gap_samples = waveform.default_gap_samples if gap_samples is None else gap_samples
        check_range(
            "this waveform's gap in samples", self.gap_samples, 0, 0 if waveform.schedule else 2**22
        )
        self.period_samples = waveform.period_samples + self.gap_samples
        self.antennas = waveform.layout.streams
        self._frames = self._samples = 0

    def process(self, item: list[bytes]) -> Iterator[Samples]:
        waveform = self.waveform
        batch = max(1, 2**16 // self.period_samples)
        silence = np.zeros((self.period_samples, waveform.layout.streams), np.complex64)
        for first in range(0, len(item), batch):
            frames = waveform.transmit(item[first : first + batch], self._frames)
            pads = self.is_regular and waveform.varies_by
            gaps = (silence[len(f) :] if pads else silence[: self.gap_samples] for f in frames)
            values = np.concatenate([*chain(*zip(frames, gaps, strict=True))])
            run = Samples(
                values, self._samples, waveform.sample_rate_hz, waveform.carrier_frequency_hz
            )
            self._frames += len(frames)
            self._samples = run.end_sample
            yield run
