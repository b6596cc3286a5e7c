"""Waveforms whose frames have a preamble, and then a header that says what follows."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from argand.errors import ArgandError, check_range
from argand.fec import Decoded
from argand.fec.field_codes import FieldCode
from argand.waveform.base import Payload, Waveform
from argand.waveform.fields import Field, FieldLayout, OfdmSymbols
from argand.waveform.grid import GridWaveform
from argand.waveform.layout import MAX_ANTENNAS, FrameLayout

FFT_SIZES = 64, 128, 256, 512, 1024, 2048
MOST_FRAME_SAMPLES = 2**22
DAMAGED = "damaged headers"
"""What `body_of` gives for a header that fails its check."""
_USUAL_SYMBOLS = 96  # of a frame, for the front end's surveys

FieldDecoder = Callable[[FieldCode, np.ndarray], list[bytes]]
"""As `FieldCode.decode`, but compiled, and from LLRs [field, coded bit] to each one's bytes."""


@dataclass(frozen=True, eq=False)
class Preamble:
    """The known symbols that start every frame.

    The first uses only every second or fourth bin, say, so that its samples repeat. That shows a
    frame and its carrier offset, as in Schmidl and Cox, "Robust frequency and timing
    synchronization for OFDM", 1997. The last two time the frame.

    Attributes:
        known: [symbol, bin] complex, on the scale of unit-power data.
        prefix_samples: [symbol]; 0 for a symbol that continues the one before it.
    """

    known: np.ndarray
    prefix_samples: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "known", np.asarray(self.known, complex))
        shape = self.known.shape
        if len(shape) != 2 or shape[0] < 2 or shape[0] != len(self.prefix_samples):
            raise ArgandError("a preamble needs two or more symbols, and a prefix for each")
        if shape[1] not in FFT_SIZES:
            raise ArgandError(
                f"the FFT size must be a power of two from 64 to 2048, got {shape[1]}"
            )
        if not np.isfinite(self.known).all() or (np.count_nonzero(self.known, 1) < 8).any():
            raise ArgandError("each symbol of a preamble needs finite values on at least 8 bins")
        if self.period_samples == shape[1]:
            raise ArgandError("a preamble's first symbol must leave every second bin empty")
        if np.gcd.reduce(np.diff(np.flatnonzero(self.known[-1]))) > 1:
            raise ArgandError(
                "a preamble's last symbol must use neighbouring bins, to time the frame"
            )

    @cached_property
    def period_samples(self) -> int:
        """After which its first symbol repeats, up to a phase."""
        size = self.known.shape[1]
        return size // int(np.gcd.reduce([size, *np.diff(np.flatnonzero(self.known[0]))]))

    @cached_property
    def body_starts(self) -> np.ndarray:
        """[symbol]: the first sample after each prefix."""
        return np.cumsum(self.prefix_samples) + self.known.shape[1] * np.arange(len(self.known))

    @cached_property
    def samples(self) -> np.ndarray:
        """[time] complex."""
        bodies = np.fft.ifft(np.fft.ifftshift(self.known, 1), norm="ortho")
        pairs = zip(bodies, self.prefix_samples, strict=True)
        return np.hstack([body[np.arange(-prefix, len(body))] for body, prefix in pairs])

    @property
    def periodic_samples(self) -> int:
        """How many of its first samples have that period."""
        continues = (self.known == self.known[0]).all(1) & (np.array(self.prefix_samples) == 0)
        return int(self.body_starts[continues[1:].cumprod().sum()]) + self.known.shape[1]

    @property
    def symbols(self) -> OfdmSymbols:
        """As one stream sends it."""
        return OfdmSymbols.known(self.known[None], self.prefix_samples)

    def layout(self, *, after: Field | None = None, **keys: Any) -> FieldLayout:
        """That of a one-stream field which follows the preamble, or else the field `after`.

        The preamble's last two symbols are its training. `keys` are `FieldLayout`'s others.
        """
        shortest = min(filter(None, self.prefix_samples[-2:]), default=max(self.prefix_samples))
        check_range(
            "behind this preamble, a prefix", keys.get("prefix_samples", 1), 1, 2 * shortest
        )
        return FieldLayout(
            training=self.known[None, -2:],
            training_starts=self.body_starts[-2:],
            first_sample=after.end_sample if after else len(self.samples),
            **keys,
        )


class HeaderWaveform(Waveform):
    """Each frame is a `Preamble`, a header, and a body whose `Field` the header gives.

    `layout` is that of the frame which `transmit` makes of a full payload. The receiver takes any.

    Attributes:
        frame_numbers: how many numbers the headers count through; None if they have none.
        is_scrambled: its spectrum is smooth whatever is sent.
        takes_any_rate: samples are taken as they come, whatever their source says of their rate.
    """

    varies_by = "headers"
    pads_payloads = False
    frame_numbers: ClassVar[int | None] = None
    is_scrambled = False
    takes_any_rate = False

    def __init__(
        self,
        preamble: Preamble,
        header: Field,
        payload_bytes: int,
        sample_rate_hz: float,
        max_cfo_hz: float | None = None,
        carrier_frequency_hz: float | None = None,
    ) -> None:
        self.preamble, self.header, self.payload_bytes = preamble, header, payload_bytes
        self.usual_body = self._body(self.header_of(payload_bytes, 0))
        layout = _layout_of(self.frame(bytes(payload_bytes), 0))
        constellations = [self.usual_body.layout.constellation] * layout.streams
        super().__init__(layout, constellations, sample_rate_hz, max_cfo_hz, carrier_frequency_hz)

    @abstractmethod
    def header_of(self, payload_bytes: int, number: int) -> bytes:
        """The header's data, for a payload of this size in the frame of this number."""

    @abstractmethod
    def body_of(self, header: bytes) -> Field | str:
        """The field that follows a header; or DAMAGED, or another name to count the frame under."""

    def read_headers(self, llr: np.ndarray, decode: FieldDecoder) -> Sequence[Field | str]:
        """The LLRs of headers [frame, coded bit] -> `body_of` each."""
        return [*map(self.body_of, decode(self.header.code, llr))]

    def frame(self, payload: bytes, number: int) -> OfdmSymbols:
        """All symbols of one frame. Its body's data have unit power."""
        body = self._body(header := self.header_of(len(payload), number))
        if body.layout.first_sample != self.header.end_sample:
            raise ArgandError(
                "a body must start where its header ends; give its layout after=header"
            )
        fields = self.header.modulate(header), body.modulate(body.pack(payload))
        return OfdmSymbols.joined(self.preamble.symbols, *fields).times(1 / body.layout.data_gain)

    def sample_bodies(self) -> list[Field]:
        """One for each number of streams and each kind of code, so that kernels can compile."""
        return [self._body(self.header_of(1, 0))]

    @cached_property
    def listening(self) -> Waveform:
        """A waveform of fixed frames in the band of these, which is all that a front end needs."""
        header, used = self.header.layout, np.zeros(self.layout.fft_size, bool)
        for layout in (header, *(body.layout for body in self.sample_bodies())):
            used |= layout.data | layout.pilots.any((0, 1))
        is_first = np.arange(_USUAL_SYMBOLS)[:, None] == 0
        prefix_samples = np.full(_USUAL_SYMBOLS, header.prefix_samples)
        known = (is_first & used)[None].astype(np.complex64)
        return (_ScrambledGrid if self.is_scrambled else GridWaveform)(
            layout=FrameLayout(known=known, data=~is_first & used, prefix_samples=prefix_samples),
            modulation="qpsk",
            sample_rate_hz=self.sample_rate_hz,
            max_cfo_hz=self.max_cfo_hz,
            carrier_frequency_hz=self.carrier_frequency_hz,
        )

    def check_source(self, antennas: int, sample_rate_hz: float | None) -> None:
        check_range("the number of antennas", antennas, 1, MAX_ANTENNAS)
        self.listening.check_source(antennas, None if self.takes_any_rate else sample_rate_hz)

    def transmit(self, payloads: Sequence[bytes], first_frame: int = 0) -> list[np.ndarray]:
        frames = self._frames(payloads, first_frame)
        return self._at_level([_layout_of(each).modulate(each.values[None])[0] for each in frames])

    def encode(self, payloads: Sequence[bytes], first_frame: int = 0) -> np.ndarray:
        """For full payloads only, whose frames have `layout`."""
        frames = self._frames(payloads, first_frame)
        return np.stack([frame.values[:, self.layout.data].T for frame in frames]).astype("F")

    def decode(self, llr: np.ndarray, decoded: Sequence[Decoded]) -> list[list[Payload]]:
        raise ArgandError(
            "frames with headers are decoded from their samples, and not from symbols"
        )

    def _frames(self, payloads: Sequence[bytes], first_frame: int) -> list[OfdmSymbols]:
        for payload in payloads:
            check_range("a payload's length in bytes", len(payload), 1, self.payload_bytes)
        return [self.frame(payload, n) for n, payload in enumerate(payloads, first_frame)]

    def _body(self, header: bytes) -> Field:
        if isinstance(body := self.body_of(header), str):
            raise ArgandError(f"the waveform's own header reads as one of its {body}")
        return body


class _ScrambledGrid(GridWaveform):
    has_crc = True


def _layout_of(frame: OfdmSymbols) -> FrameLayout:
    known = np.where(frame.is_data, 0, frame.values).astype(np.complex64)
    return FrameLayout(known=known, data=frame.is_data, prefix_samples=frame.prefix_samples)
