"""The receiving chain: `Samples` -> `Frames` -> `Symbols` -> lists of `Packet`."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from argand.phy.estimation.fitting import KnownChannel
from argand.phy.transfers import upload
from argand.phy.turbo import Receiver, Reception
from argand.runtime.block import Block
from argand.runtime.items import Frames, Packet, Samples, Symbols
from argand.runtime.load import LoadShedder
from argand.stream.sync.bursts import BurstSynchroniser
from argand.stream.sync.slots import SlotSynchroniser
from argand.stream.sync.synchroniser import Synchroniser
from argand.waveform import Waveform

_JOINED_VALUES = 2**17


def synchroniser_for(
    waveform: Waveform,
    device: torch.device | str = "cpu",
    load: LoadShedder | None = None,
    offset_hz: float | None = None,
) -> Synchroniser:
    """`offset_hz` is how far the signal lies above the source's centre; see `Resampler`."""
    kind = SlotSynchroniser if waveform.schedule else BurstSynchroniser
    return kind(waveform, device, load or LoadShedder(), offset_hz)


def placed_frames(item: Frames, device: torch.device) -> tuple[Tensor, KnownChannel | None]:
    """Frames that came through a socket are still on the host."""
    grid, h, *rest = (
        own if own is None or own.device.type == device.type else upload(own, device)
        for own in (item.grid, item.channel, item.channel_var, item.noise_cov)
    )
    assert grid is not None
    return grid, None if h is None else KnownChannel(h, *rest)


def symbols_of(item: Frames, result: Reception) -> Symbols:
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
    )


class Equaliser(Block):
    """Runs a `Receiver`: channel estimation, detection and decoding. Threads may share one."""

    backlog = 2

    def __init__(self, receiver: Receiver, load: LoadShedder | None = None) -> None:
        self.receiver, self.load = receiver, load or LoadShedder()
        self.max_delay_s = self.load.max_delay_s

    def join(self, first: Frames, second: Frames) -> Frames | None:
        """A live stream's small batches grow when it falls behind, which is how it catches up."""
        if not (first.arrived_s and second.arrived_s) or first.grid.numel() > _JOINED_VALUES:
            return None
        if (
            first.grid.shape[1] != second.grid.shape[1]
            or not first.channel is second.channel is None
        ):
            return None
        return Frames(
            torch.cat([first.grid, second.grid]),
            first.sample + second.sample,
            first.cfo_hz + second.cfo_hz,
            first.number + second.number,
            first.arrived_s + second.arrived_s,
        )

    def process(self, item: Frames) -> Iterator[Symbols]:
        arrived_s = item.arrived_s[-1] if item.arrived_s else None
        if self.load.allows_frames(item.arrived_s):
            grid, known = placed_frames(item, self.receiver.fitter.known.device)
            with torch.inference_mode():
                result = self.receiver(grid, partial(self.load.allows_round, arrived_s), known)
            yield symbols_of(item, result)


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
    for values, offset_hz in (
        (sent, None),
        (sent + 1, 1e-3),
    ):  # the second is resampled and cleaned
        for _ in synchroniser_for(waveform, device, offset_hz=offset_hz).run([Samples(values)]):
            pass
