"""The receiving chain: `Samples` -> `Frames` -> `Symbols` -> lists of `Packet`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from argand.phy.estimation.fitting import KnownChannel
from argand.phy.transfers import upload
from argand.phy.turbo import Receiver, Reception
from argand.runtime.block import Block
from argand.runtime.items import Frames, Packet, RawFrames, Samples, Symbols
from argand.runtime.load import LoadShedder
from argand.stream.sync.bursts import BurstSynchroniser
from argand.stream.sync.demodulation import FrameDemodulator
from argand.stream.sync.slots import SlotSynchroniser
from argand.stream.sync.synchroniser import Synchroniser
from argand.waveform import Waveform

_JOINED_VALUES = 2**17  # in the grids of a batch that may still grow


def synchroniser_for(
    waveform: Waveform,
    device: torch.device | str = "cpu",
    load: LoadShedder | None = None,
    offset_hz: float | None = None,
    raw: bool = False,
) -> Synchroniser:
    """The block that finds this waveform's frames.

    Args:
        offset_hz: how far the signal lies above the source's centre; see `Resampler`.
        raw: leave demodulation to the `Equaliser`, whose threads share it.
    """
    kind = SlotSynchroniser if waveform.schedule else BurstSynchroniser
    return kind(waveform, device, load or LoadShedder(), offset_hz, raw)


def placed_frames(item: Frames, device: torch.device) -> tuple[Tensor, KnownChannel | None]:
    """Frames that came through a socket are still on the host."""
    grid, h, *rest = (
        part if part is None else upload(part, device)
        for part in (item.grid, item.channel, item.channel_var, item.noise_cov)
    )
    assert grid is not None
    return grid, None if h is None else KnownChannel(h, *rest)


def symbols_of(item: Frames, result: Reception) -> Symbols:
    """A receiver's results, with the facts of their frames."""
    return Symbols(
        values=result.symbols.numpy(),
        error_var=result.error_var.numpy(),
        llr=result.llr.numpy(),
        decoded=result.decoded,
        sample=item.sample,
        cfo_hz=item.cfo_hz,
        number=item.number,
        snr_db=result.snr_db.tolist(),
        rounds=result.rounds.tolist(),
        arrived_s=item.arrived_s,
        format=item.format,
    )


class Equaliser(Block):
    """`Frames` or `RawFrames` -> `Symbols`, by a `Receiver`'s turbo loop. Threads may share one."""

    backlog = 2

    def __init__(self, receiver: Receiver, load: LoadShedder | None = None) -> None:
        self.receiver, self.load = receiver, load or LoadShedder()
        self.max_delay_s = self.load.max_delay_s

    @cached_property
    def demodulator(self) -> FrameDemodulator:
        """For `RawFrames`."""
        return FrameDemodulator(self.receiver.waveform, self.receiver.device)

    def join(
        self, first: Frames | RawFrames, second: Frames | RawFrames
    ) -> Frames | RawFrames | None:
        """A live stream's small batches grow when it falls behind, which is how it catches up."""
        layout, antennas = self.receiver.waveform.layout, _antennas(first)
        values = len(first.sample) * antennas * layout.symbols * len(layout.subcarriers)
        if not (first.arrived_s and second.arrived_s) or values > _JOINED_VALUES:
            return None
        if _antennas(second) != antennas or first.format != second.format:
            return None
        facts: dict[str, Any] = {
            name: getattr(first, name) + getattr(second, name)
            for name in ("sample", "number", "arrived_s")
        }
        match first, second:
            case RawFrames(), RawFrames():
                return replace(first, cuts=first.cuts + second.cuts, **facts)
            case Frames(channel=None), Frames(channel=None):
                grid = torch.cat([first.grid, second.grid])
                return replace(first, grid=grid, cfo_hz=first.cfo_hz + second.cfo_hz, **facts)
        return None

    def process(self, item: Frames | RawFrames) -> Iterator[Symbols]:
        if not self.load.allows_frames(item.arrived_s):
            return
        allow = partial(self.load.allows_round, item.arrived_s[-1] if item.arrived_s else None)
        with torch.inference_mode():
            if isinstance(item, RawFrames):
                (item,) = self.demodulator.process(item)
            grid, known = placed_frames(item, self.receiver.device)
            result = self.receiver(grid, allow, known, item.format)
        yield symbols_of(item, result)


def _antennas(item: Frames | RawFrames) -> int:
    return (item.grid if isinstance(item, Frames) else item.cuts[0].samples).shape[1]


class Deframer(Block):
    """Turns bits into packets, failed ones included."""

    inline = True

    def __init__(self, waveform: Waveform) -> None:
        self.waveform = waveform

    def process(self, item: Symbols) -> Iterator[list[Packet]]:
        decoded, now = self.waveform.decode(item.llr, item.decoded), time.monotonic()
        yield [
            Packet(
                payload=payload.data,
                crc_ok=payload.crc_ok,
                sample=item.sample[frame],
                user=user,
                frame=item.number[frame] if payload.frame is None else payload.frame,
                snr_db=item.snr_db[frame],
                cfo_hz=item.cfo_hz[frame],
                rounds=item.rounds[frame],
                latency_ms=1e3 * (now - item.arrived_s[frame]) if item.arrived_s else None,
            )
            for frame, payloads in enumerate(decoded)
            for user, payload in enumerate(payloads)
        ]


def warm_up_synchroniser(waveform: Waveform, device: torch.device | str) -> None:
    """Find a few frames, so that kernels compile now rather than while a live source waits."""
    frames = waveform.transmit([b""] * 4)
    sent = np.concatenate([*frames, np.zeros_like(frames[0])]).astype(np.complex64)
    for values, offset_hz in ((sent, None), (sent + 1, 1e-3)):  # then resampled and cleaned
        for _ in synchroniser_for(waveform, device, offset_hz=offset_hz).run([Samples(values)]):
            pass
