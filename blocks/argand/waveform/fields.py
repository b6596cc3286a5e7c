"""A field is a run of OFDM symbols under one constellation and one code, such as a frame's header.

A `FieldLayout` says all about it but its length, so fields of any length can share a receiver's
tables. Bins rise from -fft_size / 2, and times count samples from the start of the frame.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from argand.errors import ArgandError, check_choice
from argand.fec.field_codes import FieldCode, to_bits
from argand.waveform.base import Payload
from argand.waveform.constellation import MODULATIONS, Constellation
from argand.waveform.space_time import alamouti_encode

CRC_BYTES = 4
_CRC_RESIDUE = 0x2144DF1C


def with_crc(payload: bytes) -> bytes:
    """With the CRC-32 of Ethernet and 802.11 after it."""
    return payload + zlib.crc32(payload).to_bytes(CRC_BYTES, "little")


def ends_in_crc(data: bytes) -> bool:
    """Whether `with_crc` could have made it, of a payload that is not empty."""
    return len(data) > CRC_BYTES and zlib.crc32(data) == _CRC_RESIDUE


class OfdmSymbols(NamedTuple):
    """A stretch of a frame, as it is sent.

    Attributes:
        values: [stream, symbol, bin] complex.
        is_data: [symbol, bin] bool.
        prefix_samples: [symbol].
    """

    values: np.ndarray
    is_data: np.ndarray
    prefix_samples: np.ndarray

    @classmethod
    def known(cls, values: np.ndarray, prefix_samples: Sequence[int]) -> "OfdmSymbols":
        """Symbols that carry no data."""
        return cls(values, np.zeros(values.shape[1:], bool), np.array(prefix_samples))

    @classmethod
    def joined(cls, *parts: "OfdmSymbols") -> "OfdmSymbols":
        """One after another."""
        values, is_data, prefix_samples = zip(*parts, strict=True)
        return cls(np.hstack(values), np.vstack(is_data), np.hstack(prefix_samples))

    def times(self, factor: np.ndarray | complex) -> "OfdmSymbols":
        """With all values scaled."""
        return self._replace(values=self.values * factor)


@dataclass(frozen=True, eq=False, kw_only=True)
class FieldLayout:
    """Layouts compare by identity, so make each one once.

    Attributes:
        training: [stream, symbol, bin] complex; known symbols that show the field's channel.
        training_starts: [symbol]; the first sample after each one's prefix.
        first_sample: of the field's own first prefix.
        data: [bin] bool.
        pilots: [symbol, stream, bin] complex; sent beside the data, and repeated in a cycle.
        data_gain: the amplitude of the data, on the scale of those known values.
        order: [coded bit of a symbol]; its index in that symbol's bits [element, stream, bit].
            By default they follow in that order.
        inverted: a bit of zero is sent as the constellation labels a one.
        alamouti_streams: how many of the first streams of data are each sent on two streams; see
            `argand.waveform.space_time`.
        late_samples: how much later the field's symbols arrive than the preamble has suggested.
        mean_delay_samples: the middle of its impulse response, from that same timing.
        echo_samples: how long that response may be; by default the prefix.
    """

    training: np.ndarray
    training_starts: np.ndarray
    first_sample: int
    prefix_samples: int
    data: np.ndarray
    pilots: np.ndarray
    constellation: Constellation
    data_gain: float = 1.0
    order: np.ndarray | None = None
    inverted: bool = False
    alamouti_streams: int = 0
    late_samples: int = 0
    mean_delay_samples: float = 0.0
    echo_samples: int | None = None

    def __post_init__(self) -> None:
        for name, dtype in (("training", complex), ("pilots", complex), ("data", bool)):
            object.__setattr__(self, name, np.asarray(getattr(self, name), dtype))
        check_choice("a constellation's bits", self.constellation.bits, MODULATIONS.values())
        streams, rows, size = self.training.shape
        shapes = self.training_starts.shape, self.data.shape, self.pilots.shape[1:]
        if shapes != ((rows,), (size,), (streams, size)) or not len(self.pilots):
            raise ArgandError(
                "a field needs training [stream, symbol, bin], training_starts [symbol], data "
                f"[bin] and pilots [symbol, stream, bin], got {self.training.shape}, "
                f"{shapes[0]}, {shapes[1]} and {self.pilots.shape}"
            )
        if not self.data.any() or self.pilots[..., self.data].any():
            raise ArgandError("a field needs bins of data, and none of them may have a pilot")
        if not self.training[..., self.data].any(1).all():
            raise ArgandError("a field's training must cover every bin of its data")
        if not np.array_equal(np.sort(self.places), np.arange(self.symbol_bits)):
            raise ArgandError(f"order must name each of a symbol's {self.symbol_bits} bits once")

    @cached_property
    def fft_size(self) -> int:
        return len(self.data)

    @cached_property
    def symbol_samples(self) -> int:
        return self.prefix_samples + self.fft_size

    @cached_property
    def streams(self) -> int:
        """Of data."""
        return len(self.training) - self.alamouti_streams

    @cached_property
    def symbol_bits(self) -> int:
        """The coded bits in one OFDM symbol."""
        return int(self.data.sum()) * self.streams * self.constellation.bits

    @cached_property
    def joint_symbols(self) -> int:
        """How many OFDM symbols are detected together."""
        return 2 if self.alamouti_streams else 1

    @cached_property
    def places(self) -> np.ndarray:
        """`order`, or its default."""
        return np.arange(self.symbol_bits) if self.order is None else self.order

    @cached_property
    def band(self) -> slice:
        """The bins from the lowest to the highest with data or training."""
        used = np.flatnonzero(self.data | self.training.any((0, 1)))
        return slice(int(used[0]), int(used[-1]) + 1)

    def map(self, bits: np.ndarray) -> np.ndarray:
        """Coded bits that fill whole symbols -> [symbol, element, stream] complex."""
        placed = np.empty((len(bits) // self.symbol_bits, self.symbol_bits), np.uint8)
        placed[:, self.places] = bits.reshape(placed.shape) ^ self.inverted
        bits = placed.reshape(len(placed), -1, self.streams, self.constellation.bits)
        return self.constellation.map(bits)

    def fill(self, symbols: np.ndarray) -> OfdmSymbols:
        """Put data [symbol, element, stream] among the pilots."""
        count = len(symbols)
        values = self.pilots.take(np.arange(count), 0, mode="wrap").astype(np.complex64)
        values[..., self.data] = self.data_gain * alamouti_encode(symbols, self.alamouti_streams).mT
        prefix_samples = np.full(count, self.prefix_samples)
        return OfdmSymbols(values.swapaxes(0, 1), np.tile(self.data, (count, 1)), prefix_samples)


@dataclass(frozen=True)
class Field:
    """One field of one frame. As a body, it holds a payload and then its CRC-32.

    Attributes:
        number: the frame's, if its header gives one.
        facts: what else the header says. Its packets carry them.
        is_padded: its last symbol is filled with data. Or else the rest of that one is empty.
        iterates: its symbols lie on the layout's constellation, so decisions can refit the channel.
    """

    layout: FieldLayout
    code: FieldCode
    number: int | None = None
    facts: Mapping[str, str | int | float] = field(default_factory=dict)
    is_padded: ClassVar[bool] = False
    iterates: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if any(isinstance(value, np.generic) for value in self.facts.values()):
            plain = {key: np.asarray(value).item() for key, value in self.facts.items()}
            object.__setattr__(self, "facts", plain)

    @cached_property
    def symbols(self) -> int:
        layout = self.layout
        together = layout.joint_symbols
        return together * -(-self.code.coded_bits // (together * layout.symbol_bits))

    @cached_property
    def end_sample(self) -> int:
        """One past its last."""
        return self.layout.first_sample + self.symbols * self.layout.symbol_samples

    def pack(self, payload: bytes) -> bytes:
        """A payload -> the data that the code protects."""
        return with_crc(payload)

    def unpack(self, data: bytes) -> list[Payload]:
        """Decoded data -> at least one packet. The turbo loop goes on while any of them fails."""
        return [Payload(data[:-CRC_BYTES], ends_in_crc(data))]

    def modulate(self, data: bytes) -> OfdmSymbols:
        """Encode and map its data."""
        if len(data) != -(-self.code.data_bits // 8):
            raise ArgandError(
                f"a field's code takes {self.code.data_bits} bits, but its data have "
                f"{len(data)} bytes, with any CRC"
            )
        layout, coded = self.layout, self.code.encode(to_bits(data)[: self.code.data_bits])
        symbols = layout.map(np.pad(coded, (0, self.symbols * layout.symbol_bits - len(coded))))
        symbols[-1, self.empty_elements] = 0
        return layout.fill(symbols)

    @property
    def empty_elements(self) -> np.ndarray:
        """[element] bool: those of the last symbol that send nothing."""
        layout = self.layout
        is_empty = np.full(layout.data.sum(), not self.is_padded)
        sent = self.code.coded_bits - (self.symbols - 1) * layout.symbol_bits
        is_empty[layout.places[:sent] // (layout.streams * layout.constellation.bits)] = False
        return is_empty
