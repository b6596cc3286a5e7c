"""The pcap file format, with times in nanoseconds."""

import struct
import time
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from argand.io.file_sinks import PacketSink
from argand.stream import Packet, Samples

_NANOSECOND_MAGIC, _LONGEST_RECORD = 0xA1B23C4D, 2**18
_PAUSE_NS = 500_000_000


class PcapSink(PacketSink):
    """A record for each delivered packet. A recording starts at time zero.

    Args:
        sample_rate_hz: of the packets' `sample`, unless `see_samples` is shown another.
    """

    link_type: ClassVar[int]

    def __init__(self, path: Path | None, sample_rate_hz: float) -> None:
        super().__init__(path)
        self.rate_hz = sample_rate_hz
        facts = _NANOSECOND_MAGIC, 2, 4, _LONGEST_RECORD, self.link_type
        self._header = struct.pack("<IHH8xII", *facts)
        self._start_ns = 0

    def link_header(self, packet: Packet) -> bytes:
        """What its record has before the payload."""
        raise NotImplementedError

    def see_samples(self, item: Samples) -> None:
        """Note the source's rate."""
        self.rate_hz = item.sample_rate_hz or self.rate_hz

    def process(self, item: list[Packet]) -> Iterable[None]:
        self.write(b"".join(self._record(packet) for packet in item if packet.is_delivered))
        return ()

    def write(self, content: bytes | memoryview) -> None:
        super().write(self._header + content)
        self._header = b""

    def _record(self, packet: Packet) -> bytes:
        since_ns = round(1e9 * packet.sample / self.rate_hz)
        if packet.latency_ms is not None:
            # A sender may pause without any count of its samples showing it.
            start_ns = time.time_ns() - since_ns - round(1e6 * packet.latency_ms)
            self._start_ns = start_ns if start_ns > self._start_ns + _PAUSE_NS else self._start_ns
        content = self.link_header(packet) + packet.payload
        stamp = divmod(max(0, self._start_ns + since_ns), 10**9)
        return struct.pack("<4I", *stamp, len(content), len(content)) + content
