"""The `burst` kind: Argand's packet link. docs/waveforms.md specifies the frame."""

import struct
from collections.abc import Sequence

import anycrc
import numpy as np

from argand.errors import ArgandError, check_choice, check_range
from argand.fec import Decoded, TransportBlock, transport_block_bits
from argand.waveform.base import Payload, Waveform
from argand.waveform.constellation import Constellation
from argand.waveform.format import FrameFormat, UserFormat
from argand.waveform.layout import MAX_STREAMS, FrameLayout
from argand.waveform.sequences import gold_bits

FRAME_NUMBERS = 2**16
_FIELDS = struct.Struct(">HH")  # frame number, payload length
_HEADER_CRC, _HEADER_BYTES = anycrc.Model("CRC16-IBM-3740"), _FIELDS.size + 2
_PAYLOAD_CRC, _CRC_BYTES = anycrc.Model("CRC32-ISO-HDLC"), 4
_PILOT_SEED, _ORDER_SEED, _HEADER_SEED, _PAYLOAD_SEED = 1, 2, 3, 4
_SCRAMBLER_SHIFTS = 256

# Each header byte picks a Walsh word or its negative, which is decoded by one matrix product.
_CHIPS = 128
_WALSH = 1.0 - 2 * (np.bitwise_count(np.arange(_CHIPS)[:, None] & np.arange(_CHIPS)) & 1)
_WORDS = np.vstack([_WALSH, -_WALSH]).astype(np.float32)
_HEADER_CHIPS = _HEADER_BYTES * _CHIPS


def burst_layout(
    streams: int, fft_size: int, prefix_samples: int, data_symbols: int, pilot_interval: int
) -> FrameLayout:
    """A doubled preamble symbol, then runs of data with pilot symbols before, between and after."""
    check_range("streams", streams, 1, MAX_STREAMS)
    check_choice("fft_size", fft_size, (64, 128, 256, 512, 1024))
    check_range("prefix_samples", prefix_samples, 4, fft_size // 4)
    check_range("data_symbols", data_symbols, 1, 128)
    check_range("pilot_interval", pilot_interval, 1, 128)

    edge, centre = fft_size * 13 // 32, fft_size // 2
    used = centre + np.r_[-edge:0, 1 : edge + 1]
    tracking = centre + np.array([-3, -1, 1, 3]) * (edge // 4)
    # Streams share a pilot symbol only so far that each still samples the band twice as densely
    # as an echo of one prefix needs.
    pilot_symbols = -(-streams // min(4, fft_size // (2 * prefix_samples)))
    sharing = -(-streams // pilot_symbols)
    rows = [-1] * data_symbols  # -1 for data, else the position within a run of pilot symbols
    for before in [data_symbols, *reversed(range(0, data_symbols, pilot_interval))]:
        rows[before:before] = range(pilot_symbols)
    rows = [0, 0, *rows]  # the preamble
    # Each run of bins is dealt to them in shuffled order: a regular comb would repeat in time,
    # and time the frame ambiguously.
    keys = np.packbits(gold_bits(_ORDER_SEED, 8 * sharing * used.size)).reshape(-1, sharing)
    owner = np.argsort(keys, kind="stable").ravel()[: used.size]

    shape = (streams, len(rows), fft_size)
    amplitude, data = np.zeros(shape, np.float32), np.zeros(shape[1:], bool)
    for symbol, row in enumerate(rows):
        if row < 0:
            amplitude[:, symbol, tracking] = 1
            data[symbol, np.setdiff1d(used, tracking)] = True
        else:
            for stream in range(row * sharing, min(streams, (row + 1) * sharing)):
                amplitude[stream, symbol, used[owner == stream % sharing]] = sharing**0.5

    phases = Constellation(2).map(gold_bits(_PILOT_SEED, 2 * amplitude.size).reshape(*shape, 2))
    phases[:, 1] = phases[:, 0]
    prefix = np.r_[2 * prefix_samples, 0, np.full(len(rows) - 2, prefix_samples)]
    return FrameLayout(known=amplitude * phases, data=data, prefix_samples=prefix)


class BurstWaveform(Waveform):
    """Fixed-length frames, each with a header and one scrambled payload under a CRC.

    Args:
        code_rate: of the LDPC code, from 0.1 to 0.92; 1 for none.
    """

    pads_payloads = False

    def __init__(
        self,
        *,
        streams: int,
        modulation: str,
        sample_rate_hz: float,
        code_rate: float = 0.5,
        fft_size: int = 128,
        prefix_samples: int = 16,
        data_symbols: int = 40,
        pilot_interval: int = 10,
        max_cfo_hz: float | None = None,
        carrier_frequency_hz: float | None = None,
    ) -> None:
        layout = burst_layout(streams, fft_size, prefix_samples, data_symbols, pilot_interval)
        self.constellation = Constellation.named(modulation)
        super().__init__(
            layout, [self.constellation] * streams, sample_rate_hz, max_cfo_hz, carrier_frequency_hz
        )
        bits = self.constellation.bits
        self._symbol_chips = min(2, bits)  # one on each axis that the constellation uses
        header_symbols = _HEADER_CHIPS // self._symbol_chips
        body_symbols = max(0, layout.data_elements * streams - header_symbols)
        self._body_bits = body_symbols * bits
        if self._body_bits * code_rate < 128 and code_rate > 0:
            raise ArgandError(f"data_symbols = {data_symbols} leaves no room after the header")
        code = None
        if code_rate != 1:
            check_range("code_rate, unless it is 1,", code_rate, 0.1, 0.92)
            self._body_bits = transport_block_bits(self._body_bits * code_rate - 24, code_rate)
            code = TransportBlock(self._body_bits, code_rate, body_symbols, 1, bits)
            code.check_fit()
        self._user = UserFormat(range(streams), self.constellation, code, None, header_symbols)
        self.format = FrameFormat(layout, (self._user,))
        self.payload_bytes = min(self._body_bits // 8 - _CRC_BYTES, 2**16 - 1)
        self._scrambler = gold_bits(_PAYLOAD_SEED, self._body_bits + _SCRAMBLER_SHIFTS)
        self._chip_signs = 1 - 2 * gold_bits(_HEADER_SEED, _HEADER_CHIPS).astype(np.float32)
        # The header uses the points nearest to QPSK's, so detectors treat it as data.
        self._chip_level = self.constellation.nearest(np.array((1 + 1j) / 2**0.5)).real

    def encode(self, payloads: Sequence[bytes], first_frame: int = 0) -> np.ndarray:
        self._check_sizes(payloads, self.payload_bytes)
        numbers = [(first_frame + n) % FRAME_NUMBERS for n in range(len(payloads))]
        headers, bits = map(np.stack, zip(*map(self._encode_frame, payloads, numbers), strict=True))
        if self._user.code:
            bodies = self._user.encode([body.tobytes() for body in np.packbits(bits, 1)])
        else:
            bodies = self.constellation.map(bits.reshape(len(bits), -1, self.constellation.bits))
        return np.hstack([headers, bodies]).reshape(len(bits), -1, self.layout.streams)

    def decode(self, llr: np.ndarray, decoded: Sequence[Decoded]) -> list[list[Payload]]:
        chips = llr[:, : self._header_elements, :, :2].reshape(len(llr), -1)[:, :_HEADER_CHIPS]
        # A product for each frame: one for all would wake BLAS's threads, which then spin.
        words = (chips * self._chip_signs).reshape(len(llr), _CHIPS, -1).mT @ _WORDS[:_CHIPS]
        headers = np.concatenate([words, -words], 2).argmax(2).astype(np.uint8)
        if self._user.code:
            bodies = [np.frombuffer(body, np.uint8) for body in decoded[0].payloads]
        else:
            bodies = list(np.packbits((llr < 0).reshape(len(llr), -1)[:, -self._body_bits :], 1))
        return [
            [self._decode_frame(header.tobytes(), body)]
            for header, body in zip(headers, bodies, strict=True)
        ]

    def soft_elements(self, frame_format: FrameFormat) -> int:
        return self._header_elements if self._user.code else super().soft_elements(frame_format)

    @property
    def _header_elements(self) -> int:
        return -(-self._user.header_symbols // self.layout.streams)

    def _encode_frame(self, payload: bytes, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The header's symbols, and the body's bits before coding."""
        fields = _FIELDS.pack(number, len(payload))
        header = fields + _HEADER_CRC.calc(fields).to_bytes(2)
        # Chips of the six words alternate, so that every word meets every part of the band.
        chips = _WORDS[list(header)].T.ravel() * self._chip_signs * self._chip_level
        body = payload + _PAYLOAD_CRC.calc(fields + payload).to_bytes(_CRC_BYTES)
        bits = np.unpackbits(np.frombuffer(body, np.uint8), count=self._body_bits)
        symbols = chips.view(np.complex64) if self._symbol_chips == 2 else chips
        return symbols, bits ^ self._scrambling(number)

    def _decode_frame(self, header: bytes, scrambled: np.ndarray) -> Payload:
        fields, header_crc = header[: _FIELDS.size], int.from_bytes(header[_FIELDS.size :])
        number, length = _FIELDS.unpack(fields)
        if _HEADER_CRC.calc(fields) != header_crc or length > self.payload_bytes:
            return Payload(b"", crc_ok=False)
        body = (scrambled ^ np.packbits(self._scrambling(number))).tobytes()
        payload, crc = body[:length], int.from_bytes(body[length : length + _CRC_BYTES])
        return Payload(payload, _PAYLOAD_CRC.calc(fields + payload) == crc, number)

    def _scrambling(self, number: int) -> np.ndarray:
        return self._scrambler[number % _SCRAMBLER_SHIFTS :][: self._body_bits]
