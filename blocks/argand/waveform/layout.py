"""The one description of an OFDM frame that every receiver stage works from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from argand.errors import ArgandError, check_range

MAX_STREAMS = 8
MAX_ANTENNAS = 16
MAX_FFT_SIZE = 8192
MAX_ELEMENTS = 2**18  # symbols times FFT size
MAX_GUARD_SAMPLES = 2048  # the tables that time a frame grow as the square of this


@dataclass(frozen=True, eq=False, kw_only=True)
class FrameLayout:
    """A frame's pilots, data and prefixes. Bins rise from -fft_size / 2. Layouts compare by value.

    Attributes:
        known: [stream, symbol, bin] complex; values the receiver knows, on the scale of
            unit-power data. Zero elsewhere.
        data: [symbol, bin] bool; elements on which every stream sends a data symbol.
        prefix_samples: [symbol] int; the cyclic prefix before each symbol.
        paired_pilots: neighbouring pilots are under a cover code, even if one stream is alone.
    """

    known: np.ndarray
    data: np.ndarray
    prefix_samples: np.ndarray
    paired_pilots: bool = False

    def __post_init__(self) -> None:
        known, data, prefix = self.known, self.data, self.prefix_samples
        if known.ndim != 3 or data.shape != known.shape[1:] or prefix.shape != data.shape[:1]:
            raise ArgandError(
                "a layout needs known [stream, symbol, bin], data [symbol, bin] and "
                f"prefix_samples [symbol], got {known.shape}, {data.shape} and {prefix.shape}"
            )
        check_range("the number of streams", self.streams, 1, MAX_STREAMS)
        check_range("the FFT size", self.fft_size, 16, MAX_FFT_SIZE)
        check_range("symbols times FFT size", data.size, 1, MAX_ELEMENTS)
        check_range("the shortest prefix", prefix.min(), 0, self.fft_size)
        check_range("the longest prefix", prefix.max(), 1, self.fft_size)
        if not np.isfinite(known).all():
            raise ArgandError("known holds NaN or infinite values")
        if not data.any():
            raise ArgandError("the layout has no data elements")
        if (clash := np.argwhere(self.pilots & data)).size:
            raise ArgandError("symbol {}, bin {} is marked both known and data".format(*clash[0]))
        if (silent := np.flatnonzero(~known.any((1, 2)))).size:
            raise ArgandError(f"stream {silent[0]} has no known values to learn its channel from")

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, FrameLayout)
            and self.paired_pilots == other.paired_pilots
            and np.array_equal(self.prefix_samples, other.prefix_samples)
            and np.array_equal(self.data, other.data)
            and np.array_equal(self.known, other.known)
        )

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((np.packbits(self.data).tobytes(), np.packbits(self.pilots).tobytes()))

    @property
    def streams(self) -> int:
        return self.known.shape[0]

    @property
    def symbols(self) -> int:
        return self.known.shape[1]

    @property
    def fft_size(self) -> int:
        return self.known.shape[2]

    @property
    def frame_samples(self) -> int:
        return int(self.body_starts[-1]) + self.fft_size

    @cached_property
    def data_elements(self) -> int:
        return int(self.data.sum())

    @cached_property
    def body_starts(self) -> np.ndarray:
        """[symbol]: the first sample after each prefix."""
        return np.cumsum(self.prefix_samples) + self.fft_size * np.arange(self.symbols)

    @cached_property
    def symbol_times(self) -> np.ndarray:
        """[symbol]: the middle of each symbol, in frames from the middle of the frame."""
        return (self.body_starts + self.fft_size / 2) / self.frame_samples - 0.5

    @cached_property
    def guard_samples(self) -> int:
        """The delay spread allowed for: the shortest prefix that is not zero, to a limit."""
        return min(int(self.prefix_samples[self.prefix_samples > 0].min()), MAX_GUARD_SAMPLES)

    @cached_property
    def pilots(self) -> np.ndarray:
        """[symbol, bin] bool: some stream sends a known value."""
        return np.asarray(self.known.any(0))

    @cached_property
    def used_bins(self) -> int:
        """How many carry pilots or data."""
        return int((self.pilots | self.data).any(0).sum())

    @cached_property
    def band(self) -> slice:
        """The bins from the lowest to the highest in use. Received grids hold only these."""
        used = np.flatnonzero((self.pilots | self.data).any(0))
        return slice(int(used[0]), int(used[-1]) + 1)

    @cached_property
    def subcarriers(self) -> np.ndarray:
        """The frequency of each bin of the band, in subcarrier spacings."""
        return (np.arange(self.fft_size) - self.fft_size // 2)[self.band]

    @cached_property
    def tracking(self) -> np.ndarray:
        """[symbol, bin] bool: the few pilots that run through all data symbols.

        They show each symbol's phase, but are too far apart to show the channel's shape.
        """
        rows = self.data.any(1)
        columns = self.pilots[rows].all(0)
        mask = np.outer(rows, columns)
        sparse = 6 * columns.sum() < self.subcarriers.size
        spare = (self.known * ~mask).any((1, 2)).all()
        return mask & sparse & spare

    @cached_property
    def training(self) -> np.ndarray:
        """[stream, symbol, bin]: the known values that the channel is estimated from."""
        return self.known * ~self.tracking

    @cached_property
    def repeats(self) -> np.ndarray:
        """[symbol] bool: the symbol continues the one before it, as in 802.11's preamble."""
        same = (self.known[:, 1:] == self.known[:, :-1]).all((0, 2))
        fixed = np.asarray(self.pilots.any(1) & ~self.data.any(1))
        return np.r_[False, same & fixed[1:] & fixed[:-1] & (self.prefix_samples[1:] == 0)]

    @cached_property
    def window_leads(self) -> np.ndarray:
        """[symbol]: how many samples before its body a receiver opens each FFT window."""
        return np.where(self.repeats | (self.prefix_samples > 0), self.guard_samples // 2, 0)

    @cached_property
    def span_samples(self) -> int:
        """How much of a frame those windows read, from its start."""
        return int((self.body_starts - self.window_leads).max()) + self.fft_size

    def fill(self, symbols: np.ndarray) -> np.ndarray:
        """Data [frame, element, stream] -> grids [frame, stream, symbol, bin]."""
        grid = np.repeat(self.known[None].astype(np.complex64), len(symbols), 0)
        grid[:, :, self.data] = symbols.swapaxes(1, 2)
        return grid

    def modulate(self, grid: np.ndarray) -> np.ndarray:
        """Grids [frame, stream, symbol, bin] -> samples [frame, time, stream], by a unitary FFT."""
        bodies = np.fft.ifft(np.fft.ifftshift(grid, -1), norm="ortho")
        symbol = np.repeat(np.arange(self.symbols), self.prefix_samples + self.fft_size)
        position = (np.arange(self.frame_samples) - self.body_starts[symbol]) % self.fft_size
        return bodies[:, :, symbol, position].swapaxes(1, 2)


@dataclass(frozen=True, eq=False)
class Schedule:
    """For frames that follow each other in a cycle, and differ from the layout only in phase.

    Attributes:
        starts: [frame]; the first sample of each within the cycle.
        rotations: [frame, symbol, bin of the band]; the unit factor on what every stream sends.
    """

    starts: np.ndarray
    cycle_samples: int
    rotations: np.ndarray

    def start(self, frame: int) -> int:
        """The first sample of any frame, counted from the start of frame 0's cycle."""
        cycles, number = divmod(frame, len(self.starts))
        return cycles * self.cycle_samples + int(self.starts[number])
