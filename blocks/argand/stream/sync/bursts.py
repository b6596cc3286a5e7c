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
        self._integrity = None if waveform.has_crc else SampleLossCheck(self.layout).to(device)
        self._earliest, self._last = 0, Hit(0, 0, 0)  # no new frame starts before the earliest

    def start_run(self, restarted: bool) -> None:
        self._earliest, self._last = self.begin - self.layout.guard_samples, Hit(0, 0, 0)

    def find(self, final: bool, hurried: bool) -> Iterator[Frames]:
        search, span = self._search, self._demodulate.span_samples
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
            starts, rough = (
                upload(torch.from_numpy(np.array(own)), self.device)
                for own in zip(
                    *((hit.start - origin, hit.cfo_subcarriers) for hit in found), strict=True
                )
            )
            grid, cfo = self._demodulate(samples, starts, rough)
            if self._integrity and not (whole := self._integrity(samples, starts)).all():
                self.load.broken_frames += len(found) - int(whole.sum())
                grid, cfo, found = grid[whole], cfo[whole], list(compress(found, whole.tolist()))
            if found:
                firsts = [hit.start for hit in found]
                yield self.frames(grid, firsts, cfo.tolist(), [None] * len(found))
        self.release(self._earliest - search.history_samples - search.stride)

    def _choose(self, hits: list[Hit], last_start: int) -> list[Hit]:
        """The hits that are frames, and no echo of one just before or after them.

        One inside an earlier frame must be as strong. It shows that samples have gone missing.
        """
        found, layout, ambiguity = [], self.layout, self._search.ambiguity_samples
        for place, hit in enumerate(hits):
            rivals = (own for own in hits[place:] if own.start - hit.start <= ambiguity)
            inside = hit.start < self._last.start + layout.frame_samples - 2 * layout.guard_samples
            if (
                self._earliest <= hit.start <= last_start
                and all(own.score <= hit.score for own in rivals)
                and not (inside and hit.score < _AS_STRONG * self._last.score)
            ):
                found.append(hit)
                self._last, self._earliest = hit, hit.start + ambiguity
        return found
