"""The receiving chain: `Samples` -> `Frames` -> `Symbols` -> lists of `Packet`."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from argand.phy.receiver import Receiver
from argand.stream.block import Block
from argand.stream.buffering import Synchroniser
from argand.stream.bursts import BurstSynchroniser
from argand.stream.items import Frames, Packet, Samples, Symbols
from argand.stream.load import LoadShedder
from argand.stream.parallel import in_parallel
from argand.stream.runtime import Flowgraph
from argand.stream.slots import SlotSynchroniser
from argand.waveform import Waveform

_JOINED_VALUES = 2**17


def synchroniser_for(
    waveform: Waveform, device: torch.device | str = "cpu", load: LoadShedder | None = None
) -> Synchroniser:
    kind = SlotSynchroniser if waveform.schedule else BurstSynchroniser
    return kind(waveform, device, load or LoadShedder())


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
        return Frames(
            torch.cat([first.grid, second.grid]),
            first.sample + second.sample,
            first.cfo_hz + second.cfo_hz,
            first.number + second.number,
            first.arrived_s + second.arrived_s,
        )

    def process(self, item: Frames) -> Iterator[Symbols]:
        arrived_s = item.arrived_s[-1] if item.arrived_s else None
        if not self.load.allows_frames(arrived_s, len(item.sample)):
            return
        with torch.inference_mode():
            result = self.receiver(item.grid, partial(self.load.allows_round, arrived_s))
        yield Symbols(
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


def connect_receiver(
    graph: Flowgraph,
    waveform: Waveform,
    receiver: Receiver,
    antennas: int,
    load: LoadShedder,
    threads: int = 1,
) -> tuple[Block, Block]:
    """Join the whole chain to the graph's source. Returns the blocks that give symbols and packets.

    Every kernel is compiled by then, so that no live source has to wait for one. The first of
    the `threads` synchronises; alone, it decodes too.
    """
    device, deframer = receiver.fitter.known.device, Deframer(waveform)
    receiver.warm_up(antennas)
    frames = waveform.transmit([b""] * 4)
    x = np.concatenate([*frames, np.zeros_like(frames[0])]).astype(np.complex64)
    sent = Samples(np.pad(x, [(0, 0), (0, antennas - x.shape[1])]))
    for _ in synchroniser_for(waveform, device).run([sent]):
        pass
    equalisers = in_parallel(Equaliser(receiver, load), threads - 1)
    graph.connect(graph.source, synchroniser_for(waveform, device, load), *equalisers, deframer)
    return equalisers[-1], deframer
