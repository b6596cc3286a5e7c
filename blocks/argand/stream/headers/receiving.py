"""The blocks of a receiver for frames with headers."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from functools import partial

import numpy as np
import torch

from argand.kernels.cpu.evm import evm_db
from argand.phy.backend import Backend
from argand.phy.turbo import Receiver
from argand.runtime.block import Block
from argand.runtime.items import Samples
from argand.runtime.load import LoadShedder
from argand.runtime.losses import Cause, Loss
from argand.stream.decoded import DecodedSymbols
from argand.stream.headers.finder import BATCH_VALUES, Cutting, FoundFrames, HeaderFinder
from argand.stream.headers.floors import Floors
from argand.stream.headers.packets import HeaderPacket
from argand.stream.headers.reading import BodyReader, Reading
from argand.stream.sync.synchroniser import FrontEnd
from argand.waveform.fields import FieldLayout
from argand.waveform.headers import DAMAGED, HeaderWaveform

_LISTS = [each.name for each in fields(FoundFrames) if each.name != "rate_hz"]


class HeaderSynchroniser(FrontEnd):
    """`Samples` -> `FoundFrames`. The `backend` detects their headers."""

    def __init__(
        self,
        waveform: HeaderWaveform,
        backend: Backend,
        load: LoadShedder | None = None,
        offset_hz: float | None = None,
    ) -> None:
        self._floors = Floors()
        self.finder = HeaderFinder(waveform, backend, self._floors)
        super().__init__(waveform.listening, self.finder, load or LoadShedder(), offset_hz)
        self._takes_any_rate, self._rate_hz = waveform.takes_any_rate, waveform.sample_rate_hz
        self._frames, self._flushed_s = 0, 0.0

    def process(self, item: Samples) -> Iterator[FoundFrames]:
        if self._takes_any_rate and item.sample_rate_hz:
            self._rate_hz, item = item.sample_rate_hz, replace(item, sample_rate_hz=None)
        return super().process(self._floors.without_dc(item))

    def flush(self) -> Iterator[FoundFrames]:
        """While frames queue for the equaliser, small batches of them would only cost time."""
        if self._is_idle or time.monotonic() - self._flushed_s > self.load.delay_s / 2:
            self._flushed_s = time.monotonic()
            yield from super().flush()
        self._is_idle = True

    def explain(self) -> str:
        """Why nothing decodes, in the form of a diagnosis."""
        counts = ", ".join(f"{name} {count:,}" for name, count in self.finder.counts.most_common())
        if self._frames:
            return (
                f"bodies fail: {self._frames:,} headers were read, but no CRC passed; check the "
                "gain and the antennas, and that the waveform's keys are the transmitter's"
            )
        if counts:
            return f"no frame that can be read: preambles were found, but with {counts}"
        return (
            "no preamble: check the frequency, the sample rate, the datatype and the number of "
            "antennas, and that I and Q are not swapped"
        )

    def _finished(self, found: Iterable[FoundFrames]) -> Iterator[FoundFrames]:
        source_sample = self._resampler.source_sample
        for item in found:
            self._tell_unread()
            self._frames += len(item.sample)
            sample, end_sample = ([*map(source_sample, n)] for n in (item.sample, item.end_sample))
            yield replace(item, sample=sample, end_sample=end_sample, rate_hz=self._rate_hz)
        self._tell_unread()

    def _tell_unread(self) -> None:
        for start, reason in self.finder.unread_frames:
            sample = self._resampler.source_sample(start)
            cause = Cause.damaged if reason == DAMAGED else Cause.unsupported
            self.load.tell(Loss(cause, 1, sample, sample))
        self.finder.unread_frames.clear()


class HeaderEqualiser(Block):
    """`FoundFrames` -> `DecodedSymbols`, by a `Receiver`'s turbo loop. Threads may share one."""

    backlog = 2

    def __init__(self, receiver: Receiver, load: LoadShedder | None = None) -> None:
        self.receiver, self.load = receiver, load or LoadShedder()
        self.max_delay_s = self.load.max_delay_s

    def join(self, first: FoundFrames, second: FoundFrames) -> FoundFrames | None:
        """A live stream's small batches grow when it falls behind, which is how it catches up."""
        cuttings = first.cuttings + second.cuttings
        is_alike = len({each.samples.shape[1] for each in cuttings}) == 1
        is_small = sum(each.samples.size for each in cuttings) <= BATCH_VALUES
        if not (first.arrived_s and second.arrived_s and is_alike and is_small):
            return None
        return replace(first, **{key: getattr(first, key) + getattr(second, key) for key in _LISTS})

    def process(self, item: FoundFrames) -> Iterator[DecodedSymbols]:
        if not self.load.allows_frames(item.arrived_s):
            self.load.tell(Loss(Cause.dropped, len(item.sample), item.sample[0], item.sample[-1]))
            return
        with torch.inference_mode():
            readings = self._read(item)
        now_s = time.monotonic()
        by_frame = [_packets(item, n, reading, now_s) for n, reading in enumerate(readings)]
        if self.receiver.packets_only:
            yield DecodedSymbols.of([packet for packets in by_frame for packet in packets])
        else:
            for packets, reading, gains in zip(by_frame, readings, item.gains, strict=True):
                if channel := reading.channel:
                    channel = channel._replace(h=channel.h / gains[:, None, None, None])
                yield DecodedSymbols.of(packets, reading.soft, channel)

    def _read(self, item: FoundFrames) -> list[Reading]:
        allow = partial(self.load.allows_round, item.arrived_s[-1] if item.arrived_s else None)
        reader, (samples, hits) = BodyReader(self.receiver, allow), _joined(item.cuttings)
        by_layout = defaultdict[FieldLayout, list[int]](list)
        for n, body in enumerate(item.bodies):
            by_layout[body.layout].append(n)
        readings, symbols = dict[int, Reading](), np.array(item.symbols)
        is_overrun = np.array(item.is_overrun)
        for some in by_layout.values():
            bodies = [item.bodies[n] for n in some]
            found = reader.read(samples, hits[some], bodies, symbols[some], is_overrun[some])
            readings |= zip(some, found, strict=True)
        return [readings[n] for n in range(len(hits))]


def _joined(cuttings: list[Cutting]) -> Cutting:
    if len(cuttings) == 1:
        return cuttings[0]
    samples, hits = zip(*cuttings, strict=True)
    joined = Cutting(np.concatenate(samples), np.concatenate(hits))
    joined.hits["start"] += np.cumsum([0, *map(len, samples[:-1])]).repeat([*map(len, hits)])
    return joined


def _packets(item: FoundFrames, n: int, reading: Reading, now_s: float) -> list[HeaderPacket]:
    return [
        HeaderPacket(
            payload=payload.data,
            crc_ok=payload.crc_ok,
            sample=item.sample[n],
            user=0,
            frame=item.number[n],
            snr_db=reading.snr_db,
            evm_db=evm_db(reading.error_power),
            cfo_hz=reading.cfo * item.rate_hz,
            rounds=reading.rounds,
            latency_ms=1e3 * (now_s - item.arrived_s[n]) if item.arrived_s else None,
            part=part,
            sample_count=item.end_sample[n] - item.sample[n],
            header=item.bodies[n].facts,
        )
        for part, payload in enumerate(reading.payloads)
    ]
