"""NR transport blocks as a capture.

Its link type is that of exported PDUs. Each record names the heuristic dissector `mac_nr_udp`, and
then has that one's header and the MAC PDU. A real UDP datagram could not hold the largest blocks.
"""

import struct
from collections.abc import Sequence
from pathlib import Path

from argand.io.pcap.sink import PcapSink
from argand.stream import Packet
from argand.stream.uplink.packets import GrantPacket

_DISSECTOR = struct.pack(">HH12s4x", 13, 12, b"mac_nr_udp")  # a tag, and the end of the tags
_FDD, _TDD, _UPLINK, _C_RNTI = 1, 2, 0, 3
_PAYLOAD_TAG, _RNTI_TAG, _UE_TAG, _HARQ_TAG, _SLOT_TAG = 1, 2, 3, 6, 7


class NrMacSink(PcapSink):
    """`rntis` are each user's, for packets that have none."""

    link_type = 252

    def __init__(
        self, path: Path | None, sample_rate_hz: float, is_tdd: bool, rntis: Sequence[int] = ()
    ) -> None:
        super().__init__(path, sample_rate_hz)
        self._rntis = rntis
        self._link = b"mac-nr" + bytes([_TDD if is_tdd else _FDD, _UPLINK, _C_RNTI])

    def link_header(self, packet: Packet) -> bytes:
        if isinstance(packet, GrantPacket):
            rnti = packet.rnti
            place = _HARQ_TAG, packet.harq_id, _SLOT_TAG, packet.sfn, packet.slot
            tags = struct.pack(">BBBHH", *place)
        else:
            rnti, tags = self._rntis[packet.user], b""
        tags += struct.pack(">BHBHB", _RNTI_TAG, rnti, _UE_TAG, rnti, _PAYLOAD_TAG)
        return _DISSECTOR + self._link + tags
