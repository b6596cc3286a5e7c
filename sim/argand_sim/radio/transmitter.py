"""A transmitting radio's faults, as a block that comes before the channel."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from argand.stream import Block, Samples
from argand.stream.frontend.resampler import Interpolator
from argand.waveform.base import RMS_LEVEL
from argand_sim.radio.amplifiers import MEMORY_SAMPLES, OVERSAMPLING, TransmitterFaults
from argand_sim.radio.stream import PASS_EDGE, STOP_EDGE


class Amplifiers(Block):
    """Sends each stream of `Samples` through a transmitter of its own, at a raised sample rate.

    All have the same settings, and phases that follow from the seed. Their mean gain on the signal
    is taken out, so that a channel's SNR still holds. The output does not depend on how the input
    is cut.

    Args:
        period_samples: of the frames, for a channel that is drawn anew for each.
    """

    antennas: int

    def __init__(self, streams: int, faults: TransmitterFaults, period_samples: int) -> None:
        self.antennas, self.period_samples = streams, period_samples
        self._faults = [replace(faults, seed=faults.seed + stream) for stream in range(streams)]
        self._gains = np.array(
            [RMS_LEVEL / each.mean_gain() for each in self._faults], np.complex64
        )
        self._up = Interpolator(1 / OVERSAMPLING, PASS_EDGE, STOP_EDGE)
        self._down = Interpolator(OVERSAMPLING, PASS_EDGE / OVERSAMPLING, STOP_EDGE / OVERSAMPLING)
        self._past = np.zeros((MEMORY_SAMPLES, streams), np.complex64)

    def process(self, item: Samples) -> Iterator[Samples]:
        return self._amplified(self._up.process(item))

    def finish(self) -> Iterator[Samples]:
        yield from self._amplified(self._up.finish())
        yield from self._down.finish()

    def _amplified(self, runs: Iterable[Samples]) -> Iterator[Samples]:
        for run in runs:
            held = np.concatenate([self._past, run.values / RMS_LEVEL])
            self._past = held[-MEMORY_SAMPLES:]
            by_stream = zip(self._faults, torch.from_numpy(held).T, strict=True)
            sent = torch.stack([faults.apply(u) for faults, u in by_stream], 1).numpy()
            yield from self._down.process(replace(run, values=sent[MEMORY_SAMPLES:] * self._gains))
