"""The data field of an 802.11 frame, its scrambling and its MPDUs: sections 9.7 and 17.3.5."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from argand.fec.convolutional import RATES, TAIL_BITS, Convolutional
from argand.fec.field_codes import to_bits
from argand.waveform.base import Payload
from argand.waveform.fields import Field, OfdmSymbols, ends_in_crc
from argand.waveform.wifi.tones import SCRAMBLER

SERVICE_BYTES, DELIMITER_BYTES = 2, 4
MOST_MPDU_BYTES, MOST_PSDU_BYTES = 2**12 - 1, 2**16 - 1
_SIGNATURE = 0x4E
_PERIOD = len(SCRAMBLER)
# As the period is odd, the sequence from any state starts on one of its first 127 bytes.
_SCRAMBLING = np.resize(np.packbits(np.tile(SCRAMBLER, 8), bitorder="little"), 2**16 + 2**11)
_OFFSET_OF = {int(first) & 0x7F: offset for offset, first in enumerate(_SCRAMBLING[:_PERIOD])}


def crc8(value: int, bits: int) -> int:
    """That of HT-SIG and of a delimiter. Both it and `value` have their first bit lowest."""
    register = 0xFF
    for n in range(bits):
        register = register >> 1 ^ 0xE0 * ((register ^ value >> n) & 1)
    return register ^ 0xFF


@cache
def _delimiter(first_bytes: int) -> bytes:
    return first_bytes.to_bytes(2, "little") + bytes([crc8(first_bytes, 16), _SIGNATURE])


def aggregate(mpdus: Sequence[bytes]) -> bytes:
    """An A-MPDU."""
    psdu = b""
    for mpdu in mpdus:
        psdu += bytes(-len(psdu) % DELIMITER_BYTES) + _delimiter(len(mpdu) << 4) + mpdu
    return psdu


def _deaggregate(psdu: bytes) -> Iterator[Payload]:
    """The bytes from a bad delimiter to the next good one count as one failed MPDU."""
    read, last = 0, psdu.find(_SIGNATURE)  # the last byte of what may be a delimiter
    while last >= 0:
        place, body = last + 1 - DELIMITER_BYTES, last + 1
        first_bytes = int.from_bytes(psdu[place : place + 2], "little")
        end = body + (first_bytes >> 4)
        is_placed = place >= read and body % DELIMITER_BYTES == 0 and end <= len(psdu)
        if is_placed and psdu[place:body] == _delimiter(first_bytes):
            if place > read:
                yield Payload(psdu[read:place], False)
            if mpdu := psdu[body:end]:
                yield Payload(mpdu, ends_in_crc(mpdu))
            body = read = end + -end % DELIMITER_BYTES
        last = psdu.find(_SIGNATURE, body)
    if len(psdu) - read >= DELIMITER_BYTES:
        yield Payload(psdu[read:], False)


@dataclass(frozen=True)
class DataField(Field):
    """Its data are the SERVICE field and the PSDU, scrambled. Its packets keep their FCS."""

    is_padded = True

    def unpack(self, data: bytes) -> list[Payload]:
        if (offset := _OFFSET_OF.get(data[0] & 0x7F)) is not None:
            sequence = _SCRAMBLING[offset : offset + len(data)]
            data = (np.frombuffer(data, np.uint8) ^ sequence).tobytes()
        psdu = data[SERVICE_BYTES:]
        if self.facts["aggregate"]:
            return [*_deaggregate(psdu)] or [Payload(b"", False)]
        return [Payload(psdu, ends_in_crc(psdu))]

    def modulate_psdu(self, psdu: bytes, number: int) -> OfdmSymbols:
        """The frame's number picks the scrambler's state."""
        code, layout = self.code, self.layout
        plain = to_bits(bytes(SERVICE_BYTES) + psdu)
        if not isinstance(code, Convolutional):
            coded = code.encode(plain ^ _scrambling(number, len(plain)))
            return layout.fill(layout.map(coded))
        bits = _scrambling(number, int(self.symbols * layout.symbol_bits * RATES[code.rate]))
        bits[: len(plain)] ^= plain
        bits[len(plain) :][:TAIL_BITS] = 0
        return layout.fill(layout.map(code.encode_unended(bits)))


def _scrambling(number: int, bits: int) -> np.ndarray:
    return np.unpackbits(_SCRAMBLING[number % _PERIOD :], count=bits, bitorder="little")
