"""The synchroniser for frames that may start at any time."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import torch

from argand.kernels import placed
from argand.phy.ofdm.demodulator import SampleLossCheck
from argand.phy.sync.bursts import FrameSearch, Hit
from argand.phy.transfers import upload
from argand.runtime.items import Cut, Frames, RawFrames
from argand.runtime.load import LoadShedder
from argand.stream.sync.synchroniser import Synchroniser
from argand.waveform import Waveform

_AS_STRONG = 0.7


class BurstSynchroniser(Synchroniser):
    """Searches all samples with a `FrameSearch`.

    Each frame has its timing and carrier offset measured afresh.
    """

    def __init__(
        self,
        waveform: Waveform,
        device: torch.device | str,
        load: LoadShedder,
        offset_hz: float | None,
        raw: bool,
    ) -> None:
        super().__init__(waveform, device, load, offset_hz, raw)
        search = FrameSearch(self.layout, waveform.max_cfo_hz / waveform.spacing_hz)
        self._search = placed(search, device)
        self._loss_check = None if waveform.has_crc else SampleLossCheck(self.layout).to(device)
        self._earliest = 0  # no new frame starts before this sample
        self._last = Hit(0, 0, 0)

    def start_run(self, restarted: bool) -> None:
        self._earliest = self.begin - self.layout.guard_samples
        self._last = Hit(0, 0, 0)

    def find(self, final: bool, hurried: bool) -> Iterator[Frames | RawFrames]:
        search = self._search
        span = self.layout.span_samples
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
        if found and self._loss_check:
            starts = upload(torch.tensor([hit.start - origin for hit in found]), self.device)
            whole = self._loss_check(samples, starts).tolist()
            self.load.broken_frames += whole.count(False)
            found = list(compress(found, whole))
        firsts = [hit.start for hit in found]
        cfo = np.array([hit.cfo_subcarriers for hit in found])
        yield from self.emit(
            firsts,
            [None] * len(found),
            lambda run: [Cut(samples, np.subtract(firsts[run], origin), cfo[run])],
        )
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
