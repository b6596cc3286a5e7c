"""The block that turns payloads into samples."""

from collections.abc import Iterator

import numpy as np

from argand.errors import check_range
from argand.stream.block import Block
from argand.stream.items import Samples
from argand.waveform import Waveform

DEFAULT_GAP_SAMPLES = 256


class Transmitter(Block):
    """Lists of payloads -> `Samples`: one numbered frame for each, then `gap_samples` of silence."""

    def __init__(self, waveform: Waveform, gap_samples: int = DEFAULT_GAP_SAMPLES) -> None:
        check_range("the gap in samples", gap_samples, 0, 2**22)
        self.waveform, self.gap_samples = waveform, gap_samples
        self.period_samples = waveform.layout.frame_samples + gap_samples
        self.frames = 0

    def process(self, item: list[bytes]) -> Iterator[Samples]:
        batch = max(1, 2**16 // self.period_samples)
        for first in range(0, len(item), batch):
            frames = self.waveform.transmit(item[first : first + batch], self.frames)
            values = np.pad(frames, [(0, 0), (0, self.gap_samples), (0, 0)])
            first_sample = self.frames * self.period_samples
            self.frames += len(frames)
            yield Samples(
                values.reshape(-1, values.shape[2]), first_sample, self.waveform.sample_rate_hz
            )
