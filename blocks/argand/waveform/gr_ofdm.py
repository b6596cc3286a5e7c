"""The `gr-ofdm` kind: the frames of GNU Radio's `digital.ofdm_tx`, as version 3.10 makes them.

Two sync words are followed by one symbol of header, and then by the payload and its CRC-32. Nothing
is coded. The header has a 12-bit length, a 12-bit packet number and a CRC-8. All bits go lowest
first, and the rest of the last symbol is empty.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import anycrc
import numpy as np

from argand.errors import ArgandError, check_choice, check_range
from argand.fec.field_codes import FieldCode, Uncoded, to_bits
from argand.waveform.base import Payload
from argand.waveform.constellation import Constellation
from argand.waveform.fields import CRC_BYTES, Field, FieldLayout, OfdmSymbols
from argand.waveform.headers import DAMAGED, FFT_SIZES, HeaderWaveform, Preamble
from argand.waveform.wifi.tones import LEGACY_DATA, PILOT_TONES, POLARITY

_NUMBERS = 2**12  # of lengths, and of packets
_HEADER_BITS = 32
_HEADER_CRC = anycrc.CRC(width=8, poly=0x07, init=0xFF, refin=False, refout=False, xorout=0)
_SYNC_SEED, _HEADER_SEED, _PAYLOAD_SEED = 42, 0x6F, 0x7F
_QPSK_GAIN = 2.0
_ANY_RATE_HZ = 1e6
Values = list[float | tuple[float, float]]
"""Complex numbers in a file: each is real, or a pair of its real and imaginary parts."""


@cache
def _scrambling(seed: int) -> np.ndarray:
    """The first bytes, as uint8, of the additive scrambler with the mask 0x8A and 8 stages."""
    bits = [seed >> n & 1 for n in range(8)]
    for n in range(8 * _NUMBERS - 8):
        bits.append(bits[n + 1] ^ bits[n + 3] ^ bits[n + 7])
    return np.packbits(bits, bitorder="little")


def _scrambled(data: bytes, seed: int) -> bytes:
    return (np.frombuffer(data, np.uint8) ^ _scrambling(seed)[: len(data)]).tobytes()


@dataclass(frozen=True)
class _Body(Field):
    seed: int = 0

    def pack(self, payload: bytes) -> bytes:
        return _scrambled(super().pack(payload), self.seed)

    def unpack(self, data: bytes) -> list[Payload]:
        return super().unpack(_scrambled(data, self.seed))


@dataclass(frozen=True)
class _Octants(FieldCode):
    """8-PSK through a QPSK detector, whose LLRs are in proportion to I and Q.

    A symbol's first two bits say that I and Q are negative, and the third that Q is the larger.
    """

    data_bits: int

    @property
    def coded_bits(self) -> int:
        return 2 * -(-self.data_bits // 3)

    def triples(self, bits: np.ndarray) -> np.ndarray:
        return np.pad(bits, (0, -len(bits) % 3)).reshape(-1, 3)

    def encode(self, bits: np.ndarray) -> np.ndarray:
        return self.triples(bits)[:, :2].ravel()

    def decode(self, llr: np.ndarray) -> np.ndarray:
        i, q = llr.reshape(-1, 2).T
        return np.stack([i < 0, q < 0, abs(q) > abs(i)], 1).ravel()[: self.data_bits].view(np.uint8)


@dataclass(frozen=True)
class _EightPskBody(_Body):
    code: _Octants
    iterates = False

    def modulate(self, data: bytes) -> OfdmSymbols:
        left, below, steep = self.code.triples(to_bits(data)).T.astype(int)
        angle = np.pi / 8 * (1 + 2 * steep)
        points = (1 - 2 * left) * np.cos(angle) + 1j * (1 - 2 * below) * np.sin(angle)
        elements = self.layout.places[::2] // 2
        symbols = np.zeros((self.symbols, len(elements)), complex)
        symbols[:, elements] = np.pad(points, (0, symbols.size - len(points))).reshape(
            symbols.shape
        )
        return self.layout.fill(symbols[..., None])


def _bins(key: str, carriers: Sequence[Sequence[int]], size: int) -> np.ndarray:
    """From GNU Radio's list of each symbol's carriers, which may count down from the FFT size."""
    if any(each != carriers[0] for each in carriers):
        raise ArgandError(f"{key} that change from symbol to symbol are not supported")
    for carrier in (listed := carriers[0] if carriers else []):
        check_range(f"each of {key}", carrier, -size, size - 1)
    if len(set(bins := (np.array(listed, int) + size // 2) % size)) < len(bins):
        raise ArgandError(f"{key} names a carrier twice")
    return bins


def _complex(key: str, values: Values, count: int) -> np.ndarray:
    check_range(f"the number of values in {key}", len(values), count, count)
    return np.array(
        [complex(*each) if isinstance(each, tuple) else each for each in values], complex
    )


def _sync_word(is_sent: np.ndarray, amplitude: float) -> np.ndarray:
    """GNU Radio's default: NumPy's first random bits, on the carriers from 0 up and round."""
    word = np.fft.ifftshift(is_sent).astype(float)
    word[word > 0] = 1 - 2 * np.random.RandomState(_SYNC_SEED).randint(2, size=is_sent.sum())
    return amplitude * np.fft.fftshift(word)


class GrOfdmWaveform(HeaderWaveform):
    """Its keys are the arguments of `ofdm_tx`, with the same defaults.

    Args:
        sample_rate_hz: without it, samples are taken at whatever rate they have.
        packet_bytes: the most that Argand's transmitter puts in one frame.
    """

    frame_numbers = _NUMBERS
    ignored = r"^(rolloff|packet_length_tag_key|debug_log)$"
    adopts_rate = True

    def __init__(
        self,
        *,
        fft_len: int = 64,
        cp_len: int = 16,
        occupied_carriers: list[list[int]] | None = None,
        pilot_carriers: list[list[int]] | None = None,
        pilot_symbols: list[Values] | None = None,
        bps_header: int = 1,
        bps_payload: int = 1,
        sync_word1: Values | None = None,
        sync_word2: Values | None = None,
        scramble_bits: bool = False,
        packet_bytes: int = 500,
        sample_rate_hz: float | None = None,
        max_cfo_hz: float | None = None,
        carrier_frequency_hz: float | None = None,
    ) -> None:
        check_choice("fft_len", fft_len, FFT_SIZES)
        check_range("cp_len", cp_len, 4, fft_len // 2)
        check_choice("bps_header", bps_header, (1, 2))
        check_choice("bps_payload", bps_payload, (1, 2, 3))
        check_range("packet_bytes", packet_bytes, 1, _NUMBERS - 1 - CRC_BYTES)
        self._data_bins = _bins("occupied_carriers", occupied_carriers or [[*LEGACY_DATA]], fft_len)
        check_range(
            "the header's room in bits", bps_header * len(self._data_bins), _HEADER_BITS, 2**12
        )
        if pilot_carriers is None:
            pilot_carriers = [[*PILOT_TONES]]
        pilot_bins = _bins("pilot_carriers", pilot_carriers, fft_len)
        self._pilots = np.zeros((1, 1, fft_len), complex)
        if len(pilot_bins):
            rows = pilot_symbols or np.outer(POLARITY, [1, 1, 1, -1]).tolist()
            self._pilots = self._pilots.repeat(len(rows), 0)
            for pilots, row in zip(self._pilots, rows, strict=True):
                pilots[0, pilot_bins] = _complex("each row of pilot_symbols", row, len(pilot_bins))

        is_active = np.isin(np.arange(fft_len), [*self._data_bins, *pilot_bins])
        words = [
            _sync_word(is_active & (np.arange(fft_len) % 2 == 1), 2**0.5),
            _sync_word(is_active, 1),
        ]
        words[1][fft_len // 2] = 0
        for n, given in enumerate((sync_word1, sync_word2)):
            words[n] = words[n] if given is None else _complex(f"sync_word{n + 1}", given, fft_len)
        self.preamble = Preamble(np.array(words), [cp_len] * 2)

        self.is_scrambled, self.takes_any_rate = scramble_bits, sample_rate_hz is None
        self._header_seed = _HEADER_SEED * scramble_bits
        self._is_eight_psk = bps_payload == 3
        header_layout = self._layout(bps_header)
        header = Field(header_layout, Uncoded(header_layout.symbol_bits))
        self._body_layout = self._layout(bps_payload, after=header)
        rate_hz = _ANY_RATE_HZ if sample_rate_hz is None else sample_rate_hz
        super().__init__(
            self.preamble, header, packet_bytes, rate_hz, max_cfo_hz, carrier_frequency_hz
        )

    def header_of(self, payload_bytes: int, number: int) -> bytes:
        data = _header_data(payload_bytes + CRC_BYTES, number % _NUMBERS)
        return _scrambled(data.ljust(-(-self.header.code.data_bits // 8), b"\0"), self._header_seed)

    def body_of(self, header: bytes) -> Field | str:
        data = _scrambled(header[: _HEADER_BITS // 8], self._header_seed)
        number, length = divmod(int.from_bytes(data[:3], "little"), _NUMBERS)
        if data != _header_data(length, number) or length <= CRC_BYTES:
            return DAMAGED
        seed = _PAYLOAD_SEED * self.is_scrambled
        if self._is_eight_psk:
            return _EightPskBody(self._body_layout, _Octants(8 * length), number, seed=seed)
        return _Body(self._body_layout, Uncoded(8 * length), number, seed=seed)

    def _layout(self, bits_per_symbol: int, after: Field | None = None) -> FieldLayout:
        bits, size = min(bits_per_symbol, 2), self._pilots.shape[2]
        elements = self._data_bins.argsort().argsort()
        return self.preamble.layout(
            after=after,
            prefix_samples=self.preamble.prefix_samples[0],
            data=np.isin(np.arange(size), self._data_bins),
            pilots=np.roll(self._pilots, -bool(after), 0),
            constellation=Constellation(bits),
            data_gain=_QPSK_GAIN if bits_per_symbol == 2 else 1.0,
            order=(bits * elements[:, None] + np.arange(bits)).ravel(),
            inverted=bits_per_symbol < 3,
        )


def _header_data(length: int, number: int) -> bytes:
    crc = _HEADER_CRC.calc(struct.pack("<HH", length, number))
    return (length + _NUMBERS * number).to_bytes(3, "little") + bytes([crc])
