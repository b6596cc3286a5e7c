"""802.11 MPDUs as a capture, each behind a header as radiotap.org defines it."""

import struct
from pathlib import Path
from typing import Any

from argand.io.pcap.sink import PcapSink
from argand.stream import Packet, Samples
from argand.stream.headers.packets import HeaderPacket

# Fields follow in the order of their bits in the mask, each on a multiple of its alignment.
_FLAGS, _RATE, _CHANNEL, _SIGNAL_DB, _NOISE_DB, _MCS, _A_MPDU = 1, 2, 3, 12, 13, 19, 20
_ALIGNMENTS = {_CHANNEL: 2, _A_MPDU: 4}
_FIXED_BYTES = 8
_HAS_FCS = 0x10
_OFDM, _IN_2_GHZ, _IN_5_GHZ = 0x40, 0x80, 0x100
_MCS_KNOWN = 0x3F  # bandwidth, index, guard interval, format, code and STBC


class RadiotapSink(PcapSink):
    """The signal's level is given as its SNR, over noise at 0 dB: a radio's gain is not known.

    Args:
        carrier_hz: the channel's centre. Without it, that is `offset_hz` above the source's.
    """

    link_type = 127

    def __init__(
        self, path: Path | None, sample_rate_hz: float, carrier_hz: float | None, offset_hz: float
    ) -> None:
        super().__init__(path, sample_rate_hz)
        self._carrier_hz, self._offset_hz = carrier_hz, offset_hz
        self._centre_hz: float | None = None

    def see_samples(self, item: Samples) -> None:
        super().see_samples(item)
        self._centre_hz = item.frequency_hz and item.frequency_hz + self._offset_hz

    def link_header(self, packet: Packet) -> bytes:
        assert isinstance(packet, HeaderPacket)
        fields, content = self._fields(packet), b""
        for bit in sorted(fields):
            content += bytes(-len(content) % _ALIGNMENTS.get(bit, 1)) + fields[bit]
        mask = sum(1 << bit for bit in fields)
        return struct.pack("<xxHI", _FIXED_BYTES + len(content), mask) + content

    def _fields(self, packet: HeaderPacket) -> dict[int, bytes]:
        header: Any = packet.header
        snr_db = round(min(255, max(0, packet.snr_db)))
        fields = {_FLAGS: bytes([_HAS_FCS]), _SIGNAL_DB: bytes([snr_db]), _NOISE_DB: bytes(1)}
        if 0 < (mhz := round((self._carrier_hz or self._centre_hz or 0) / 1e6)) < 2**16:
            fields[_CHANNEL] = struct.pack(
                "<HH", mhz, _OFDM | (_IN_2_GHZ if mhz < 3e3 else _IN_5_GHZ)
            )
        if header["format"] == "legacy":
            fields[_RATE] = bytes([round(2 * header["rate_mbps"])])
        else:
            flags = header["short_guard"] << 2 | header["ldpc"] << 4 | header["stbc"] << 5
            fields[_MCS] = bytes([_MCS_KNOWN, flags, header["mcs"]])
        if header["aggregate"]:  # its MPDUs share a reference number
            fields[_A_MPDU] = struct.pack("<I4x", packet.sample % 2**32)
        return fields
