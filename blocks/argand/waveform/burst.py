"""The `burst` kind: Argand's packet link. docs/waveforms.md specifies the frame."""

import struct
from collections.abc import Sequence

import anycrc
import numpy as np

from argand.errors import ArgandError, check_range
from argand.waveform.base import Payload, Waveform
from argand.waveform.constellation import Constellation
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
_HEADER_SYMBOLS = _HEADER_BYTES * _CHIPS // 2


def burst_layout(
    streams: int, fft_size: int, prefix_samples: int, data_symbols: int, pilot_interval: int
) -> FrameLayout:
    """A doubled preamble symbol, then runs of data with pilot symbols before, between and after."""
    check_range("streams", streams, 1, MAX_STREAMS)
    if fft_size not in (64, 128, 256, 512, 1024):
        raise ArgandError(f"fft_size must be 64, 128, 256, 512 or 1024, got {fft_size}")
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
    """Fixed-length frames, each with a header and one scrambled payload under a CRC."""

    def __init__(
        self,
        *,
        streams: int,
        modulation: str,
        sample_rate_hz: float,
        fft_size: int = 128,
        prefix_samples: int = 16,
        data_symbols: int = 40,
        pilot_interval: int = 10,
        max_cfo_hz: float | None = None,
    ) -> None:
        layout = burst_layout(streams, fft_size, prefix_samples, data_symbols, pilot_interval)
        super().__init__(layout, modulation, sample_rate_hz, max_cfo_hz)
        self._body_bits = (
            layout.data_elements * streams - _HEADER_SYMBOLS
        ) * self.constellation.bits
        self.payload_bytes = min(self._body_bits // 8 - _CRC_BYTES, 2**16 - 1)
        if self.payload_bytes < 1:
            raise ArgandError(f"data_symbols = {data_symbols} leaves no room after the header")
        self._scrambler = gold_bits(_PAYLOAD_SEED, self._body_bits + _SCRAMBLER_SHIFTS)
        self._chip_signs = 1 - 2 * gold_bits(_HEADER_SEED, 2 * _HEADER_SYMBOLS).astype(np.float32)
        # The header uses the four points nearest to QPSK's, so detectors treat it as data.
        self._chip_level = self.constellation.nearest(np.array((1 + 1j) / 2**0.5)).real

    def encode(self, payloads: Sequence[bytes], first_frame: int = 0) -> np.ndarray:
        self._check_sizes(payloads)
        frames = [
            self._encode_frame(payload, number % FRAME_NUMBERS)
            for number, payload in enumerate(payloads, first_frame)
        ]
        return np.stack(frames).reshape(len(frames), -1, self.layout.streams)

    def decode(self, llr: np.ndarray) -> list[Payload]:
        return [self._decode_frame(frame.reshape(-1, self.constellation.bits)) for frame in llr]

    def _encode_frame(self, payload: bytes, number: int) -> np.ndarray:
        fields = _FIELDS.pack(number, len(payload))
        header = fields + _HEADER_CRC.calc(fields).to_bytes(2)
        # Chips of the six words alternate, so that every word meets every part of the band.
        chips = _WORDS[list(header)].T.ravel() * self._chip_signs * self._chip_level
        body = payload + _PAYLOAD_CRC.calc(fields + payload).to_bytes(_CRC_BYTES)
        bits = np.unpackbits(np.frombuffer(body, np.uint8), count=self._body_bits)
        scrambled = (bits ^ self._scrambling(number)).reshape(-1, self.constellation.bits)
        return np.r_[chips.view(np.complex64), self.constellation.map(scrambled)]

    def _decode_frame(self, llr: np.ndarray) -> Payload:
        chips = llr[:_HEADER_SYMBOLS, :2].ravel() * self._chip_signs
        header = bytes((_WORDS @ chips.reshape(_CHIPS, -1)).argmax(0).tolist())
        fields, header_crc = header[: _FIELDS.size], int.from_bytes(header[_FIELDS.size :])
        number, length = _FIELDS.unpack(fields)
        if _HEADER_CRC.calc(fields) != header_crc or length > self.payload_bytes:
            return Payload(b"", crc_ok=False)
        body = np.packbits((llr[_HEADER_SYMBOLS:] < 0).ravel() ^ self._scrambling(number)).tobytes()
        payload, crc = body[:length], int.from_bytes(body[length : length + _CRC_BYTES])
        return Payload(payload, _PAYLOAD_CRC.calc(fields + payload) == crc, number)

    def _scrambling(self, number: int) -> np.ndarray:
        return self._scrambler[number % _SCRAMBLER_SHIFTS :][: self._body_bits]
