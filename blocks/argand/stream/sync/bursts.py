"""The synchroniser for frames that may start at any time."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import torch

from argand.kernels import placed
from argand.phy.ofdm.demodulator import Demodulator, SampleLossCheck
from argand.phy.sync.bursts import FrameSearch, Hit
from argand.phy.transfers import upload
from argand.runtime.items import Frames
from argand.runtime.load import LoadShedder
from argand.stream.sync.synchroniser import Synchroniser
from argand.waveform import Waveform

_AS_STRONG = 0.7


class BurstSynchroniser(Synchroniser):
    """Searches all samples with a `FrameSearch`, and demodulates each frame that it finds.

    Each frame has its timing and carrier offset measured afresh.
    """

    def __init__(
        self,
        waveform: Waveform,
        device: torch.device | str,
        load: LoadShedder,
        offset_hz: float | None,
    ) -> None:
        super().__init__(waveform, device, load, offset_hz)
        search = FrameSearch(self.layout, waveform.max_cfo_hz / waveform.spacing_hz)
        self._search = placed(search, device)
        self._demodulate = placed(Demodulator(self.layout), device)
        self._loss_check = None if waveform.has_crc else SampleLossCheck(self.layout).to(device)
        self._earliest = 0  # no new frame starts before this sample
        self._last = Hit(0, 0, 0)

    def start_run(self, restarted: bool) -> None:
        self._earliest = self.begin - self.layout.guard_samples
        self._last = Hit(0, 0, 0)

    def find(self, final: bool, hurried: bool) -> Iterator[Frames]:
        search = self._search
        span = self._demodulate.span_samples
        lookahead = search.reach_samples + search.ambiguity_samples
        # A frame is timed on its echoes' centre, so the last one may seem to overrun the end.
        last_start = (
            self.end - span + self.layout.guard_samples // 2
            if final
            else self.end - max(span, lookahead)
        )
        if last_start < self._earliest:
            return
        origin = (self._earliest - search.history_samples) // search.stride * search.stride
        samples = self.read(origin, last_start + max(span, lookahead))
        busy_until = self._last.start + span - search.history_samples if self._last.score else 0
        hits = search(samples[: last_start + lookahead - origin], busy_until - origin)
        found = self._choose([hit._replace(start=origin + hit.start) for hit in hits], last_start)
        # A start just before the limit may be timed just after it next time, so look again.
        self._earliest = max(self._earliest, last_start - search.history_samples)
        if found:
            places = np.array([hit.start - origin for hit in found])
            offsets = np.array([hit.cfo_subcarriers for hit in found])
            starts = upload(torch.from_numpy(places), self.device)
            rough_cfo = upload(torch.from_numpy(offsets), self.device)
            grid, cfo = self._demodulate(samples, starts, rough_cfo)
            if self._loss_check and not (whole := self._loss_check(samples, starts)).all():
                self.load.broken_frames += len(found) - int(whole.sum())
                grid, cfo = grid[whole], cfo[whole]
                found = list(compress(found, whole.tolist()))
            if found:
                firsts = [hit.start for hit in found]
                yield self.frames(grid, firsts, cfo.tolist(), [None] * len(found))
        self.release(self._earliest - search.history_samples - search.stride)

    def _choose(self, hits: list[Hit], last_start: int) -> list[Hit]:
        """The hits that are frames, rather than weaker images of a frame just before or after.

        A hit inside an earlier frame counts only if it is about as strong, as after lost samples.
        """
        layout = self.layout
        ambiguity = self._search.ambiguity_samples
        found = []
        for place, hit in enumerate(hits):
            rivals = (rival for rival in hits[place:] if rival.start - hit.start <= ambiguity)
            inside = hit.start < self._last.start + layout.frame_samples - 2 * layout.guard_samples
            if (
                self._earliest <= hit.start <= last_start
                and all(rival.score <= hit.score for rival in rivals)
                and not (inside and hit.score < _AS_STRONG * self._last.score)
            ):
                found.append(hit)
                self._last = hit
                self._earliest = hit.start + ambiguity
        return found
