"""The receiving chain: `Samples` -> `Frames` -> `Symbols` -> lists of `Packet`."""

from collections.abc import Iterator

import torch

from argand.phy.receiver import Receiver
from argand.stream.block import Block
from argand.stream.buffering import Synchroniser
from argand.stream.bursts import BurstSynchroniser
from argand.stream.items import Frames, Packet, Symbols
from argand.stream.slots import SlotSynchroniser
from argand.waveform import Waveform


def synchroniser_for(waveform: Waveform, device: torch.device | str = "cpu") -> Synchroniser:
    return (SlotSynchroniser if waveform.schedule else BurstSynchroniser)(waveform, device)


class Equaliser(Block):
    """Runs a `Receiver`: channel estimation, detection and decoding."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver

    def process(self, item: Frames) -> Iterator[Symbols]:
        with torch.inference_mode():
            result = self.receiver(item.grid)
        yield Symbols(
            values=result.symbols.cpu().numpy(),
            error_var=result.error_var.cpu().numpy(),
            llr=result.llr.cpu().numpy(),
            words=[own.cpu().numpy() for own in result.words],
            sample=item.sample,
            cfo_hz=item.cfo_hz,
            number=item.number,
            snr_db=result.snr_db.tolist(),
            rounds=result.rounds.tolist(),
        )


class Deframer(Block):
    """Turns bits into packets, failed ones included."""

    def __init__(self, waveform: Waveform) -> None:
        self.waveform = waveform

    def process(self, item: Symbols) -> Iterator[list[Packet]]:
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
            )
            for frame, payloads in enumerate(self.waveform.decode(item.llr, item.words))
            for user, payload in enumerate(payloads)
        ]
