"""What both synchronisers share: holding samples until they can be used."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from argand.stream.block import Block
from argand.stream.items import Frames, Samples
from argand.waveform import Waveform

_BATCH_VALUES = 2**18  # samples times antennas


class Synchroniser(Block):
    """`Samples` -> `Frames`, each once, however the stream is cut. Get one from `synchroniser_for`.

    A gap or a restart ends a run of samples, and a frame that it touches is lost.

    Attributes:
        begin, end: the samples that are held. Indices count from the stream's start.
    """

    def __init__(self, waveform: Waveform, device: torch.device | str) -> None:
        self.waveform, self.layout, self.device = waveform, waveform.layout, device
        self.begin = self.end = self._examined = 0
        self._held: deque[np.ndarray] = deque()
        self._antennas = 0  # zero between runs

    def start_run(self, restarted: bool) -> None:
        raise NotImplementedError

    def find(self, final: bool) -> Iterator[Frames]:
        """Emit what the samples held so far settle; everything, if the run has ended."""
        raise NotImplementedError

    def process(self, item: Samples) -> Iterator[Frames]:
        self.waveform.check_source(item.values.shape[1], item.sample_rate_hz)
        if item.restarted or item.first_sample != self.end or not self._antennas:
            yield from self.finish()
            self._antennas = item.values.shape[1]
            self.begin = self.end = self._examined = item.first_sample
            self.start_run(item.restarted)
        batch = max(_BATCH_VALUES // self._antennas, 2 * self.layout.frame_samples)
        for first in range(0, len(item.values), batch):
            self._held.append(item.values[first : first + batch])
            self.end += len(self._held[-1])
            if self.end - self._examined >= batch:
                yield from self.flush()

    def flush(self) -> Iterator[Frames]:
        if self.end > self._examined:
            self._examined = self.end
            yield from self.find(final=False)

    def finish(self) -> Iterator[Frames]:
        if self._antennas:
            yield from self.find(final=True)
            self._held.clear()
            self._antennas, self._examined = 0, self.end

    def read(self, begin: int, end: int) -> Tensor:
        """[rx, time] on the device, with zeros for what is not held, and for NaN and infinity."""
        values, first = np.zeros((self._antennas, end - begin), np.complex64), self.begin
        for piece in self._held:
            part = piece[max(0, begin - first) : max(0, end - first)]
            values[:, max(0, first - begin) :][:, : len(part)] = part.T
            first += len(piece)
        samples = torch.from_numpy(values).to(self.device)
        torch.view_as_real(samples).nan_to_num_(0, 0, 0)
        return samples

    def release(self, before: int) -> None:
        while self._held and self.begin + len(self._held[0]) <= before:
            self.begin += len(self._held.popleft())
