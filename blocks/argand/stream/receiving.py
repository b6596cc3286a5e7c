"""The receiving chain: `Samples` -> `Frames` -> `Symbols` -> lists of `Packet`."""

from collections.abc import Iterator

import torch

from argand.kernels import compiled
from argand.phy.decoding import UserDecoder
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
    """Runs a `Receiver`: channel estimation, tracking and detection."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver

    def process(self, item: Frames) -> Iterator[Symbols]:
        with torch.inference_mode():
            values, error_var, llr, snr_db = (
                part.cpu().numpy() for part in self.receiver(item.grid)
            )
        yield Symbols(
            values, error_var, llr, item.sample, item.cfo_hz, item.number, snr_db.tolist()
        )


class Decoder(Block):
    """Soft bits to packets, failed ones included."""

    def __init__(self, waveform: Waveform, device: torch.device | str = "cpu") -> None:
        self.waveform, self.device = waveform, torch.device(device)
        self._users = [UserDecoder(user).to(device) for user in waveform.coded]
        if self.device.type == "cpu":
            for user in self._users:
                user.ldpc = compiled(user.ldpc)

    def process(self, item: Symbols) -> Iterator[list[Packet]]:
        llr = torch.from_numpy(item.llr).to(self.device).movedim(1, -1)
        posteriors = [user(llr).cpu().numpy() for user in self._users]
        yield [
            Packet(
                payload=payload.data,
                crc_ok=payload.crc_ok,
                sample=item.sample[frame],
                user=user,
                frame=item.number[frame] if payload.frame is None else payload.frame,
                snr_db=item.snr_db[frame],
                cfo_hz=item.cfo_hz[frame],
            )
            for frame, payloads in enumerate(self.waveform.decode(item.llr, posteriors))
            for user, payload in enumerate(payloads)
        ]


def warm_up(equaliser: Equaliser, decoder: Decoder, antennas: int) -> None:
    """Compile the kernels now, rather than while a live source waits."""
    known = equaliser.receiver.known
    silence = Frames(known.new_zeros(1, antennas, *known.shape[1:]), [0], [0.0], [None])
    next(decoder.process(next(equaliser.process(silence))))
