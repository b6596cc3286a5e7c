"""NR transport blocks as a capture for Wireshark.

The file is pcap, with the link type of exported PDUs. Each record names the heuristic dissector
`mac_nr_udp`, and then has that one's header and the MAC PDU. A real UDP datagram could not hold the
largest blocks.
"""

import struct
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from argand.io.file_sinks import PacketSink
from argand.stream import Packet, Samples
from argand.stream.uplink.packets import GrantPacket

_NANOSECOND_MAGIC, _LONGEST_RECORD, _EXPORTED_PDU = 0xA1B23C4D, 2**18, 252
_FILE_HEADER = struct.pack("<IHH8xII", _NANOSECOND_MAGIC, 2, 4, _LONGEST_RECORD, _EXPORTED_PDU)
_DISSECTOR = struct.pack(">HH12s4x", 13, 12, b"mac_nr_udp")  # a tag, and the end of the tags
_FDD, _TDD, _UPLINK, _C_RNTI = 1, 2, 0, 3
_PAYLOAD_TAG, _RNTI_TAG, _UE_TAG, _HARQ_TAG, _SLOT_TAG = 1, 2, 3, 6, 7


class PcapSink(PacketSink):
    """A record for each delivered block. A recording starts at time zero.

    Args:
        sample_rate_hz: of the packets' `sample`, unless `see_samples` is shown another.
        rntis: each user's, for packets that have none.
    """

    def __init__(
        self, path: Path | None, sample_rate_hz: float, is_tdd: bool, rntis: Sequence[int] = ()
    ) -> None:
        super().__init__(path)
        self._rate_hz, self._rntis = sample_rate_hz, rntis
        self._link = b"mac-nr" + bytes([_TDD if is_tdd else _FDD, _UPLINK, _C_RNTI])
        self._header = _FILE_HEADER
        self._start_ns: int | None = None

    def see_samples(self, item: Samples) -> None:
        """Note the source's rate."""
        self._rate_hz = item.sample_rate_hz or self._rate_hz

    def process(self, item: list[Packet]) -> Iterable[None]:
        self.write(b"".join(self._record(packet) for packet in item if packet.is_delivered))
        return ()

    def write(self, content: bytes | memoryview) -> None:
        super().write(self._header + content)
        self._header = b""

    def _record(self, packet: Packet) -> bytes:
        since_ns = round(1e9 * packet.sample / self._rate_hz)
        if self._start_ns is None:
            age_ns = since_ns + round(1e6 * (packet.latency_ms or 0))
            self._start_ns = 0 if packet.latency_ms is None else time.time_ns() - age_ns
        if isinstance(packet, GrantPacket):
            rnti = packet.rnti
            place = _HARQ_TAG, packet.harq_id, _SLOT_TAG, packet.sfn, packet.slot
            tags = struct.pack(">BBBHH", *place)
        else:
            rnti, tags = self._rntis[packet.user], b""
        tags += struct.pack(">BHBHB", _RNTI_TAG, rnti, _UE_TAG, rnti, _PAYLOAD_TAG)
        pdu = _DISSECTOR + self._link + tags + packet.payload
        stamp = divmod(self._start_ns + since_ns, 10**9)
        return struct.pack("<4I", *stamp, len(pdu), len(pdu)) + pdu
