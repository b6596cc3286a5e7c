"""Leaving out the second copy of a frame, which an antenna that is out of step gives."""

import logging
from collections import deque
from collections.abc import Iterator

from argand.runtime.block import Block
from argand.runtime.items import Packet
from argand.stream.decoded import DecodedSymbols
from argand.stream.headers.packets import HeaderPacket

_REMEMBERED = 128  # packets; two whole A-MPDUs
_TIMING_SAMPLES = 16


class RepeatFilter(Block):
    """`DecodedSymbols` -> their packets, each once.

    No transmitter sends a frame again before it has ended, so such a copy shows a skew. From then
    on, shorter frames that recur after just that time are copies too.
    """

    inline = True

    def __init__(self) -> None:
        self._latest: dict[tuple[int, bytes], HeaderPacket] = {}
        self._keys = deque[tuple[int, bytes]]()
        self._skew_samples: int | None = None

    def process(self, item: DecodedSymbols) -> Iterator[list[Packet]]:
        yield [packet for packet in item.packets if not self._is_copy(packet)]

    def _is_copy(self, packet: Packet) -> bool:
        assert isinstance(packet, HeaderPacket)
        if not packet.crc_ok:
            return False
        key = packet.part, packet.payload
        last, self._latest[key] = self._latest.get(key), packet
        if last is None:
            self._keys.append(key)
            if len(self._keys) > _REMEMBERED:
                del self._latest[self._keys.popleft()]
            return False
        lag = packet.sample - last.sample
        if self._skew_samples is None and 0 < lag < 0.9 * last.sample_count:
            self._skew_samples = lag
            logging.getLogger("argand").warning(
                "frames come twice, %d samples apart: the antennas are out of step, which is not "
                "corrected for this waveform; start the radio's channels together",
                lag,
            )
        return self._skew_samples is not None and abs(lag - self._skew_samples) < _TIMING_SAMPLES
