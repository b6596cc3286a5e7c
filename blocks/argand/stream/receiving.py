"""The receiving chain: `Samples` -> `Frames` -> `Symbols` -> lists of `Packet`."""

from collections.abc import Iterator

import numpy as np
import torch

from argand.phy.ofdm import Demodulator
from argand.phy.receiver import Receiver
from argand.phy.search import FrameSearch, Hit
from argand.stream.block import Block
from argand.stream.items import Frames, Packet, Samples, Symbols
from argand.waveform import Waveform

_BATCH_VALUES = 2**18  # samples times antennas


class Synchroniser(Block):
    """Finds each frame once, however the stream is cut. A frame that a gap touches is lost."""

    def __init__(self, waveform: Waveform, device: torch.device | str = "cpu") -> None:
        self.waveform, self.device = waveform, device
        layout = waveform.layout
        self._search = FrameSearch(layout, waveform.max_cfo_hz / waveform.spacing_hz).to(device)
        self._demodulate = Demodulator(layout).to(device)
        self._held: list[np.ndarray] = []
        self._origin = 0  # of the first sample held
        self._end: int | None = None  # of the samples held; None between runs
        self._searched = 0  # the end at the last search
        self._earliest = 0  # no new frame starts before this

    def process(self, item: Samples) -> Iterator[Frames]:
        antennas = item.values.shape[1]
        self.waveform.check_source(antennas, item.sample_rate_hz)
        if item.restarted or item.first_sample != self._end:
            yield from self.finish()
            lead = self._search.history_samples
            self._held = [np.zeros((lead, antennas), np.complex64)]
            self._origin, self._searched = item.first_sample - lead, item.first_sample
            self._earliest = item.first_sample - self.waveform.layout.guard_samples
        batch = max(_BATCH_VALUES // antennas, 2 * self.waveform.layout.frame_samples)
        self._end = item.first_sample
        for first in range(0, len(item.values), batch):
            self._held.append(item.values[first : first + batch])
            self._end += len(self._held[-1])
            if self._end - self._searched >= batch:
                yield from self.flush()

    def flush(self) -> Iterator[Frames]:
        if self._end is not None and self._end > self._searched:
            yield from self._find_frames(self._end, self._end)

    def finish(self) -> Iterator[Frames]:
        if self._end is not None:
            padding = self._search.reach_samples + self._search.ambiguity_samples
            self._held.append(np.zeros((padding, self._held[0].shape[1]), np.complex64))
            slack = self.waveform.layout.guard_samples // 2
            yield from self._find_frames(self._end + padding, self._end + slack)
            self._held, self._end = [], None

    def _find_frames(self, end: int, real_end: int) -> Iterator[Frames]:
        held, origin, search = (
            np.concatenate(self._held, dtype=np.complex64),
            self._origin,
            self._search,
        )
        samples = torch.from_numpy(held).to(self.device).T.contiguous()
        torch.view_as_real(samples).nan_to_num_(0, 0, 0)
        hits = [hit._replace(start=origin + hit.start) for hit in search(samples)]
        last_start = min(
            real_end - self._demodulate.span_samples,
            end - search.reach_samples - search.ambiguity_samples,
        )
        found = self._choose(hits, last_start)

        # A start just before the limit may be timed just after it next time, so look again.
        self._earliest = max(self._earliest, last_start - search.history_samples)
        spent = (
            max(0, self._earliest - search.history_samples - origin)
            // search.stride
            * search.stride
        )
        self._held, self._origin, self._searched = [held[spent:]], origin + spent, end
        if found:
            starts = torch.tensor([hit.start - origin for hit in found], device=self.device)
            rough = torch.tensor([hit.cfo_subcarriers for hit in found], device=self.device)
            frames = samples.unfold(1, self._demodulate.span_samples, 1).transpose(0, 1)[starts]
            grid, cfo = self._demodulate(frames, rough)
            yield Frames(
                grid, [hit.start for hit in found], (cfo * self.waveform.spacing_hz).tolist()
            )

    def _choose(self, hits: list[Hit], last_start: int) -> list[Hit]:
        """The hits that are whole frames: not inside an earlier one, nor an echo of a later one."""
        layout, found = self.waveform.layout, []
        for place, hit in enumerate(hits):
            if not self._earliest <= hit.start <= last_start:
                continue
            rivals = (
                h for h in hits[place:] if h.start - hit.start <= self._search.ambiguity_samples
            )
            if all(rival.score <= hit.score for rival in rivals):
                found.append(hit)
                self._earliest = hit.start + layout.frame_samples - 2 * layout.guard_samples
        return found


class Equaliser(Block):
    """Runs a `Receiver`: channel estimation, tracking and detection."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver

    def warm_up(self, antennas: int) -> None:
        """Compile the kernels now, rather than while a live source waits."""
        known = self.receiver.known
        silence = known.new_zeros(1, antennas, *known.shape[1:])
        next(self.process(Frames(silence, [0], [0.0])))

    def process(self, item: Frames) -> Iterator[Symbols]:
        with torch.inference_mode():
            values, error_var, llr, snr_db = (
                part.cpu().numpy() for part in self.receiver(item.grid)
            )
        yield Symbols(values, error_var, llr, item.sample, item.cfo_hz, snr_db.tolist())


class Decoder(Block):
    """Soft bits to packets, failed ones included."""

    def __init__(self, waveform: Waveform) -> None:
        self.waveform = waveform

    def process(self, item: Symbols) -> Iterator[list[Packet]]:
        frames = zip(
            self.waveform.decode(item.llr), item.sample, item.snr_db, item.cfo_hz, strict=True
        )
        yield [
            Packet(
                payload=payload.data,
                crc_ok=payload.crc_ok,
                sample=sample,
                user=0,
                frame=payload.frame,
                snr_db=snr_db,
                cfo_hz=cfo_hz,
            )
            for payload, sample, snr_db, cfo_hz in frames
        ]
