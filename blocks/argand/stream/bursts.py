"""The synchroniser for frames that may start at any time."""

from collections.abc import Iterator

import numpy as np
import torch

from argand.kernels import placed
from argand.phy.ofdm import Demodulator
from argand.phy.search import FrameSearch, Hit
from argand.phy.transfers import upload
from argand.stream.buffering import Synchroniser
from argand.stream.items import Frames
from argand.stream.load import LoadShedder
from argand.waveform import Waveform


class BurstSynchroniser(Synchroniser):
    def __init__(self, waveform: Waveform, device: torch.device | str, load: LoadShedder) -> None:
        super().__init__(waveform, device, load)
        search = FrameSearch(self.layout, waveform.max_cfo_hz / waveform.spacing_hz)
        self._search = placed(search, device)
        self._demodulate = placed(Demodulator(self.layout), device)
        self._earliest = 0  # no new frame starts before this

    def start_run(self, restarted: bool) -> None:
        self._earliest = self.begin - self.layout.guard_samples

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
        hits = search(samples[: last_start + lookahead - origin])
        found = self._choose([hit._replace(start=origin + hit.start) for hit in hits], last_start)
        # A start just before the limit may be timed just after it next time, so look again.
        self._earliest = max(self._earliest, last_start - search.history_samples)
        if found:
            firsts = [hit.start for hit in found]
            starts = upload(torch.from_numpy(np.array(firsts) - origin), self.device)
            rough = upload(
                torch.from_numpy(np.array([hit.cfo_subcarriers for hit in found])), self.device
            )
            grid, cfo = self._demodulate(samples, starts, rough)
            cfo_hz = [own * self.waveform.spacing_hz for own in cfo.tolist()]
            yield Frames(grid, firsts, cfo_hz, [None] * len(found), self.arrivals(firsts))
        self.release(self._earliest - search.history_samples - search.stride)

    def _choose(self, hits: list[Hit], last_start: int) -> list[Hit]:
        """The hits that are whole frames: not inside an earlier one, nor an echo of a later one."""
        found = []
        for place, hit in enumerate(hits):
            rivals = (
                h for h in hits[place:] if h.start - hit.start <= self._search.ambiguity_samples
            )
            if self._earliest <= hit.start <= last_start and all(
                h.score <= hit.score for h in rivals
            ):
                found.append(hit)
                self._earliest = (
                    hit.start + self.layout.frame_samples - 2 * self.layout.guard_samples
                )
        return found
