"""The chain from a source's samples to frames."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any, Protocol

import numpy as np
import torch

from argand.phy.ofdm.sample_loss import SampleLossCheck
from argand.runtime.block import Block
from argand.runtime.items import Frames, RawFrames, Samples
from argand.runtime.load import LoadShedder
from argand.runtime.losses import Cause, Loss
from argand.stream.frontend.cleaner import Cleaner
from argand.stream.frontend.resampler import Resampler
from argand.stream.sync.aligner import Aligner
from argand.stream.sync.bursts import BurstFinder
from argand.stream.sync.demodulation import FrameDemodulator
from argand.stream.sync.slots import SlotFinder
from argand.waveform import Waveform


class Finder(Protocol):
    """A block that searches clean samples."""

    def process(self, item: Samples) -> Iterable[Any]: ...
    def flush(self) -> Iterable[Any]: ...
    def finish(self) -> Iterable[Any]: ...
    def drain(self) -> Iterable[Any]:
        """Flush, for a source that has paused."""


class FrontEnd(Block):
    """Resamples `Samples` if need be and cleans them, for a finder whose results it gives.

    Args:
        offset_hz: how far the signal lies above the source's centre; see `Resampler`.
    """

    backlog = 2
    wake_s = 0.05

    def __init__(
        self, waveform: Waveform, finder: Finder, load: LoadShedder, offset_hz: float | None
    ) -> None:
        self.waveform, self.load = waveform, load
        self.max_delay_s = load.max_delay_s
        self._resampler = Resampler(waveform, offset_hz)
        self._cleaner = Cleaner(waveform, load, self._resampler.source_sample)
        self._finder = finder
        self._is_idle = True  # nothing has come since the last flush

    def process(self, item: Samples) -> Iterator[Any]:
        self.waveform.check_source(item.values.shape[1], item.sample_rate_hz)
        self._is_idle = False
        if item.restarted or self.load.allows_samples(item.arrived_s, len(item.values)):
            for run in self._resampler.process(item):
                yield from self._search(self._cleaner.process(run))
        else:
            self.load.tell(Loss(Cause.no_samples, 0, item.first_sample, item.end_sample - 1))

    def flush(self) -> Iterator[Any]:
        """If the source has paused, nothing waits any longer for a measurement."""
        was_idle, self._is_idle = self._is_idle, True
        yield from self._search(self._cleaner.drain() if was_idle else self._cleaner.flush())
        yield from self._finished(self._finder.drain() if was_idle else self._finder.flush())

    def finish(self) -> Iterator[Any]:
        for run in self._resampler.finish():
            yield from self._search(self._cleaner.process(run))
        yield from self._search(self._cleaner.finish())
        yield from self._finished(self._finder.finish())

    def _search(self, runs: Iterable[Samples]) -> Iterator[Any]:
        for run in runs:
            yield from self._finished(self._finder.process(run))

    def _finished(self, found: Iterable[Any]) -> Iterator[Any]:
        """The finder's items, with their samples counted as the source counts them."""
        raise NotImplementedError


class Synchroniser(FrontEnd):
    """`Samples` -> `Frames`, each once, however the stream is cut.

    Clean samples are brought into step across antennas, and searched. A gap or a restart ends a run
    of samples, and a frame that it touches is lost.

    Args:
        raw: give `RawFrames`, and so do only what must be done in order.
    """

    def __init__(
        self,
        waveform: Waveform,
        device: torch.device | str,
        load: LoadShedder,
        offset_hz: float | None,
        raw: bool,
    ) -> None:
        kind = SlotFinder if waveform.schedule else BurstFinder
        self.aligner = Aligner(waveform, kind, device)
        super().__init__(waveform, self.aligner, load, offset_hz)
        self._demodulator = None if raw else FrameDemodulator(waveform, device)
        self._loss_check = None if waveform.has_crc else SampleLossCheck(waveform.layout)

    def _finished(self, found: Iterable[RawFrames]) -> Iterator[Frames | RawFrames]:
        for item in found:
            if self._loss_check:
                item = self._unbroken(item, self._loss_check)
            if item.sample:
                item = replace(item, sample=[*map(self._resampler.source_sample, item.sample)])
                yield from self._demodulator.process(item) if self._demodulator else [item]

    def _unbroken(self, item: RawFrames, check: SampleLossCheck) -> RawFrames:
        by_cut = [check(cut.samples, torch.from_numpy(cut.starts)).tolist() for cut in item.cuts]
        whole = np.concatenate(by_cut)
        self.load.broken_frames += int((~whole).sum())
        for sample in map(self._resampler.source_sample, compress(item.sample, ~whole)):
            self.load.tell(Loss(Cause.broken, 1, sample, sample))
        return item if whole.all() else item.take(whole)
