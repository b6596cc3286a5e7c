"""What an equaliser gives if it makes the packets itself, as each frame has a format of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from argand.runtime.block import Block
from argand.runtime.items import Packet, Sounding, Symbols

Soft = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A frame's symbols and their error variance [symbol], and their LLRs [symbol, bit]."""


@dataclass(frozen=True, kw_only=True)
class DecodedSymbols(Symbols):
    """Packets, and the symbols of at most one frame, whose streams take turns in a single one."""

    packets: Sequence[Packet]

    @classmethod
    def of(
        cls, packets: Sequence[Packet], soft: Soft | None = None, channel: Sounding | None = None
    ) -> "DecodedSymbols":
        """`soft` and `channel` are those of the first packet's frame."""
        values, error_var, llr = soft or (np.zeros(0, np.complex64), np.zeros(0), np.zeros((0, 1)))
        shown = packets[: bool(soft)]
        return cls(
            values=values[None, :, None][: len(shown)],
            error_var=error_var[None, :, None][: len(shown)],
            llr=llr[None, :, None][: len(shown)],
            decoded=[],
            sample=[packet.sample for packet in shown],
            cfo_hz=[packet.cfo_hz for packet in shown],
            number=[packet.frame for packet in shown],
            snr_db=[packet.snr_db for packet in shown],
            rounds=[packet.rounds for packet in shown],
            channel=channel,
            packets=packets,
        )


class PacketTaker(Block):
    """`DecodedSymbols` -> their packets."""

    inline = True

    def process(self, item: DecodedSymbols) -> Iterator[Sequence[Packet]]:
        yield item.packets
