"""What flows between blocks. Items are shared between readers, so no block changes one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from argand.fec import Decoded
from argand.waveform import FrameFormat

if TYPE_CHECKING:
    from torch import Tensor

    from argand.phy.stretch import Stretch


CONTENT_AXES = {
    "symbols": ("element", "stream"),
    "llrs": ("element", "stream", "bit"),
    "channel": ("symbol", "bin", "rx", "stream"),
}
"""What `Symbols` hold of each frame, and its axes in files and on sockets."""


@dataclass(frozen=True)
class Samples:
    """A contiguous run of I/Q samples.

    Attributes:
        values: [time, antenna] complex64, or `PackedSamples` of integers on their way to a GPU.
        first_sample: its index in the stream. Lost samples are counted, so a jump shows a loss.
        sample_rate_hz, frequency_hz: None if the source does not state them.
        restarted: true if an unknown time has passed since the previous run.
        arrived_s: the `time.monotonic` of its arrival from a live source, which lets the receiver
            drop late samples; None if the source can wait.
    """

    values: np.ndarray
    first_sample: int = 0
    sample_rate_hz: float | None = None
    frequency_hz: float | None = None
    restarted: bool = False
    arrived_s: float | None = None

    @property
    def end_sample(self) -> int:
        """The index one past the last sample."""
        return self.first_sample + len(self.values)


class Cut(NamedTuple):
    """Some frames that lie in one stretch of samples.

    Attributes:
        samples: [time, antenna], at the waveform's rate and on the host.
        starts: [frame]; indices into them.
        cfo: [frame], in subcarriers; that of the lock, or for bursts right to within half of one.
        drift_ppm: of the clock, for frames whose pilots cannot tell.
    """

    samples: "Tensor | Stretch"
    starts: np.ndarray
    cfo: np.ndarray
    drift_ppm: float = 0.0


@dataclass(frozen=True)
class RawFrames:
    """Frames that are found but not yet demodulated, which any thread or process can then do.

    The fields after `cuts` are those of `Frames`.
    """

    cuts: list[Cut]
    sample: list[int]
    number: list[int | None]
    format: FrameFormat
    arrived_s: list[float] | None = None

    def take(self, wanted: np.ndarray) -> "RawFrames":
        """The frames for which `wanted` [frame] is true."""
        by_cut = np.split(wanted, np.cumsum([len(cut.starts) for cut in self.cuts[:-1]], dtype=int))
        cuts = [
            cut._replace(starts=cut.starts[some], cfo=cut.cfo[some])
            for cut, some in zip(self.cuts, by_cut, strict=True)
            if some.any()
        ]
        sample, number = [*compress(self.sample, wanted)], [*compress(self.number, wanted)]
        arrived_s = self.arrived_s and [*compress(self.arrived_s, wanted)]
        return RawFrames(cuts, sample, number, self.format, arrived_s)


@dataclass(frozen=True)
class Frames:
    """Synchronised frames: `grid` [frame, rx, symbol, bin], and facts about each.

    `number` is a frame's place in its schedule, or None for a waveform that has none.
    `arrived_s` is that of each frame's last sample. All have one `format`; None stands for the
    waveform's usual one. Grids cover the waveform's band, whatever part of it the format uses.
    `pilot_cfo_hz` is the part of `cfo_hz` that the pilots added to what the prefixes showed.

    Frames whose `channel` is known or estimated are called estimates. It, `channel_var` and
    `noise_cov` are the h, error_var and noise_cov of a `ChannelEstimate`.
    """

    grid: "Tensor"
    sample: list[int]
    cfo_hz: Sequence[float]
    number: list[int | None]
    arrived_s: list[float] | None = None
    channel: "Tensor | None" = None
    channel_var: "Tensor | None" = None
    noise_cov: "Tensor | None" = None
    format: FrameFormat | None = None
    pilot_cfo_hz: Sequence[float] | None = None

    def take(self, frames: slice) -> "Frames":
        """A run of them."""
        by_frame = {name: part for name, part in vars(self).items() if name != "format"}
        return replace(
            self, **{name: part[frames] for name, part in by_frame.items() if part is not None}
        )


class Sounding(NamedTuple):
    """Estimates of h in y = h x + n, where x has unit power and y is the samples' unitary FFT.

    Attributes:
        h: [frame, rx, stream, symbol, bin] complex.
        first_subcarrier: the frequency of bin 0, in subcarrier spacings from the carrier.
    """

    h: np.ndarray
    first_subcarrier: int


@dataclass(frozen=True, kw_only=True)
class Symbols:
    """A batch of detected frames. Each list has an entry for each frame.

    Attributes:
        values: [frame, element, stream] complex; unbiased estimates of the symbols.
        error_var: [frame, element, stream]; their error variance.
        llr: [frame, element, stream, bit]; the detector's LLRs, before decoding.
        decoded: the transport blocks of each coded user, if they have been decoded.
        sample, cfo_hz, snr_db, rounds: as in `Packet`.
        number, arrived_s, format: as in `Frames`.
        user_cfo_hz: [frame, coded user]; each user's offset from `cfo_hz`, if users differ.
        amplifiers: [stream, amplitude] complex; the PAs' gain curves, if a frame has shown them.
        channel: the channel estimates, if a block has called `Setup.ask_for_channel`.
    """

    values: np.ndarray
    error_var: np.ndarray
    llr: np.ndarray
    decoded: list[Decoded]
    sample: list[int]
    cfo_hz: list[float]
    number: list[int | None]
    snr_db: list[float]
    rounds: list[int]
    arrived_s: list[float] | None = None
    format: FrameFormat | None = None
    user_cfo_hz: np.ndarray | None = None
    amplifiers: np.ndarray | None = None
    channel: Sounding | None = None

    def by_frame(self, content: str) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """Each frame's values of one of CONTENT_AXES, and the facts that files and tags give."""
        values, common = self.llr if content == "llrs" else self.values, {}
        if content == "channel" and self.sample:
            assert self.channel
            values = self.channel.h.transpose(0, 3, 4, 1, 2)
            common = {"first_subcarrier": self.channel.first_subcarrier}
        facts = zip(values, self.sample, self.snr_db, self.cfo_hz, strict=True)
        for frame, sample, snr_db, cfo_hz in facts:
            yield frame, {"sample": sample, "snr_db": snr_db, "cfo_hz": cfo_hz, **common}


@dataclass(frozen=True, kw_only=True)
class Packet:
    """One user's payload in one frame. Blocks pass packets in lists.

    Attributes:
        payload: the decoded bytes.
        crc_ok: whether the CRC passed; None for a waveform that has no CRC.
        sample: the index of the frame's first sample in the stream.
        user: the index of the NR user; 0 for other waveforms.
        frame: the burst's number, or the slot's number within its radio frame.
        snr_db: the frame's SNR per stream and antenna.
        evm_db: the error power of this user's equalised symbols, relative to the constellation's
            power; None where it cannot be measured.
        cfo_hz: the measured carrier frequency offset.
        rounds: how many turbo iterations the frame took.
        latency_ms: the time since the frame's last sample was read; None unless the source is live.
    """

    payload: bytes
    crc_ok: bool | None
    sample: int
    user: int
    frame: int | None
    snr_db: float
    evm_db: float | None = None
    cfo_hz: float
    rounds: int = 0
    latency_ms: float | None = None

    @property
    def is_delivered(self) -> bool:
        """Whether its payload is one to pass on."""
        return self.crc_ok is not False

    @property
    def is_first(self) -> bool:
        """Whether it is sure to be its frame's first. That is not so if user 0 is silent."""
        return self.user == 0

    def fields(self) -> dict[str, Any]:
        """By name, as logs and PDUs have them."""
        return dict(vars(self))
