"""The receiving chain: `Samples` -> `Frames` -> `Symbols` -> lists of `Packet`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from argand.kernels.cpu.evm import error_power, evm_db
from argand.kernels.cuda.driver import hand_over, own_stream
from argand.phy.estimation.fitting import KnownChannel
from argand.phy.hardware.facts import FrameFacts
from argand.phy.hardware.transmitter import amplifier_gains
from argand.phy.recovery import Reading
from argand.phy.transfers import upload
from argand.phy.turbo import Receiver, Reception
from argand.runtime.block import Block
from argand.runtime.items import Frames, Packet, RawFrames, Samples, Sounding, Symbols
from argand.runtime.load import LoadShedder
from argand.stream.memory import Memory
from argand.stream.reading import BlindReader
from argand.stream.symbol_phases import SymbolPhaseTrial
from argand.stream.sync.demodulation import FrameDemodulator
from argand.stream.sync.synchroniser import Synchroniser
from argand.waveform import Waveform

_JOINED_VALUES = 2**17  # in the grids of a batch that may still grow
_SILENT_SINR = 0.05  # -13 dB, far below what any code decodes at


def synchroniser_for(
    waveform: Waveform,
    device: torch.device | str = "cpu",
    load: LoadShedder | None = None,
    offset_hz: float | None = None,
    raw: bool = False,
) -> Synchroniser:
    """The block that finds this waveform's frames.

    Args:
        offset_hz: how far the signal lies above the source's centre; see `Resampler`.
        raw: leave demodulation to the `Equaliser`, whose threads share it.
    """
    waveform.require_fixed_format("synchroniser_for")
    return Synchroniser(waveform, device, load or LoadShedder(), offset_hz, raw)


def placed_frames(item: Frames, device: torch.device) -> tuple[Tensor, KnownChannel | None]:
    """Frames that came through a socket are still on the host."""
    grid, h, *rest = (
        part if part is None else upload(part, device)
        for part in (item.grid, item.channel, item.channel_var, item.noise_cov)
    )
    assert grid is not None
    return grid, None if h is None else KnownChannel(h, *rest)


def symbols_of(item: Frames, result: Reception, waveform: Waveform) -> Symbols:
    """A receiver's results, with the facts of their frames."""
    h, first_subcarrier = result.channel, int(waveform.layout.subcarriers[0])
    return Symbols(
        values=result.symbols.numpy(),
        error_var=result.error_var.numpy(),
        llr=result.llr.numpy(),
        decoded=result.decoded,
        sample=item.sample,
        cfo_hz=[*item.cfo_hz],
        number=item.number,
        snr_db=result.snr_db.tolist(),
        rounds=result.rounds.tolist(),
        arrived_s=item.arrived_s,
        format=item.format,
        channel=None if h is None else Sounding(h.numpy(force=True), first_subcarrier),
    )


class _Parts(NamedTuple):
    receiver: Receiver
    demodulator: FrameDemodulator
    phase_trial: SymbolPhaseTrial | None


class Equaliser(Block):
    """`Frames` or `RawFrames` -> `Symbols`, by a `Receiver`'s turbo loop.

    It keeps a `Memory` of its stream. Threads may share one.

    Args:
        make_spare: gives the receiver that takes over if this one's GPU runs out of memory.
    """

    backlog = 2

    def __init__(
        self,
        receiver: Receiver,
        load: LoadShedder | None = None,
        make_spare: Callable[[], Receiver] | None = None,
    ) -> None:
        self.load, self._make_spare = load or LoadShedder(), make_spare and cache(make_spare)
        self.max_delay_s = self.load.max_delay_s
        self._memory = Memory()
        self._use(receiver)

    @property
    def receiver(self) -> Receiver:
        """The one in use."""
        return self._parts.receiver

    @property
    def demodulator(self) -> FrameDemodulator:
        """For `RawFrames`."""
        return self._parts.demodulator

    def _use(self, receiver: Receiver) -> None:
        """All parts change at once, as other threads may be reading them."""
        waveform, device = receiver.waveform, receiver.device
        trial = None if waveform.symbol_phases is None else SymbolPhaseTrial(waveform, device)
        self._parts = _Parts(receiver, FrameDemodulator(waveform, device), trial)

    def join(
        self, first: Frames | RawFrames, second: Frames | RawFrames
    ) -> Frames | RawFrames | None:
        """A live stream's small batches grow when it falls behind, which is how it catches up."""
        layout, antennas = self.receiver.waveform.layout, _antennas(first)
        values = len(first.sample) * antennas * layout.symbols * len(layout.subcarriers)
        if not (first.arrived_s and second.arrived_s) or values > _JOINED_VALUES:
            return None
        if _antennas(second) != antennas or first.format != second.format:
            return None
        facts: dict[str, Any] = {
            name: getattr(first, name) + getattr(second, name)
            for name in ("sample", "number", "arrived_s")
        }
        match first, second:
            case RawFrames(), RawFrames():
                return replace(first, cuts=first.cuts + second.cuts, **facts)
            case Frames(channel=None), Frames(channel=None) if not (
                first.grid.is_cuda or second.grid.is_cuda
            ):
                grid = torch.cat([first.grid, second.grid])
                both = first.pilot_cfo_hz and second.pilot_cfo_hz
                facts["pilot_cfo_hz"] = both and [*(first.pilot_cfo_hz or ()), *both]
                return replace(first, grid=grid, cfo_hz=[*first.cfo_hz, *second.cfo_hz], **facts)
        return None

    def process(self, item: Frames | RawFrames) -> Iterator[Symbols]:
        yield from self.in_turn(item)()

    def in_turn(self, item: Frames | RawFrames) -> Callable[[], list[Symbols]]:
        return partial(self._process, item, self._memory.count(len(item.sample)))

    def close(self, failed: bool = False) -> None:
        self._memory = Memory()

    def _process(self, item: Frames | RawFrames, ordinals: range) -> list[Symbols]:
        try:
            if not self.load.allows_frames(item.arrived_s):
                return []
            try:
                return [self._receive(item, ordinals)]
            except (RuntimeError, MemoryError) as error:
                if not self._make_spare:
                    raise
                hand_over(error)
                self._use(self._make_spare())
                return [self._receive(item, ordinals)]
        finally:
            self._memory.close(ordinals)

    def _receive(self, item: Frames | RawFrames, ordinals: range) -> Symbols:
        receiver, demodulator, phase_trial = self._parts
        allow = partial(self.load.allows_round, item.arrived_s[-1] if item.arrived_s else None)
        with torch.inference_mode(), own_stream(receiver.device):
            if isinstance(item, RawFrames):
                item = demodulator.start(item)
            grid, known = placed_frames(item, receiver.device)
            if known:
                facts = FrameFacts(np.arange(len(grid)), item.number, item.cfo_hz)
                reception = receiver(grid, allow, known, item.format, facts=facts)
                return symbols_of(item, reception, receiver.waveform)
            reader = BlindReader(receiver, phase_trial, self._memory, allow)
            return _with_findings(receiver, item, *reader.read(replace(item, grid=grid), ordinals))


def _with_findings(
    receiver: Receiver, item: Frames, cfo_hz: list[float], reading: Reading
) -> Symbols:
    """The symbols, with what the reading has found of the transmitters."""
    waveform, reception = receiver.waveform, reading.reception
    symbols = symbols_of(replace(item, cfo_hz=cfo_hz), reception, waveform)
    if reading.offsets.any():
        symbols = replace(symbols, user_cfo_hz=reading.offsets * waveform.spacing_hz)
    if beliefs := [lesson.transmitter for _, lesson in reception.lessons if lesson.transmitter]:
        model = receiver.backend.hardware((item.format or waveform.format).layout)
        gains = amplifier_gains(
            model.amplifier, torch.from_numpy(beliefs[-1].mean).to(receiver.device)
        )
        symbols = replace(symbols, amplifiers=gains.numpy(force=True))
    return symbols


def _antennas(item: Frames | RawFrames) -> int:
    return (item.grid if isinstance(item, Frames) else item.cuts[0].samples).shape[1]


class Deframer(Block):
    """Turns bits into packets, failed ones included. A user who is silent has none."""

    inline = True

    def __init__(self, waveform: Waveform) -> None:
        self.waveform = waveform
        # Packets count the source's samples, whose rate may be as low as the band is wide.
        frame_s = waveform.layout.span_samples / waveform.sample_rate_hz
        self._overlap_samples = 0.9 * frame_s * min(2 * waveform.edge_hz, waveform.sample_rate_hz)
        self._last: dict[int, Packet] = {}  # by user

    def process(self, item: Symbols) -> Iterator[list[Packet]]:
        decoded, now = self.waveform.decode(item.llr, item.decoded), time.monotonic()
        packets, powers = [], self._error_powers(item, users=len(decoded[0]) if decoded else 1)
        for frame, payloads in enumerate(decoded):
            for user, payload in enumerate(payloads):
                if payload.crc_ok is False and self._is_silent(item, frame, user):
                    continue
                own_hz = 0.0 if item.user_cfo_hz is None else float(item.user_cfo_hz[frame, user])
                packet = Packet(
                    payload=payload.data,
                    crc_ok=payload.crc_ok,
                    sample=item.sample[frame],
                    user=user,
                    frame=item.number[frame] if payload.frame is None else payload.frame,
                    snr_db=item.snr_db[frame],
                    evm_db=evm_db(powers[user][frame]),
                    cfo_hz=item.cfo_hz[frame] + own_hz,
                    rounds=item.rounds[frame],
                    latency_ms=1e3 * (now - item.arrived_s[frame]) if item.arrived_s else None,
                )
                if not self._is_echo(packet):
                    packets.append(packet)
        yield packets

    def _error_powers(self, item: Symbols, users: int) -> list[list[float]]:
        """[user][frame]. Where payloads are not the format's users', each gets all streams'."""
        frame_format = item.format or self.waveform.format
        powers = np.zeros((len(item.sample), frame_format.layout.streams))
        for run in frame_format.runs:
            symbols, error_var = item.values[:, run.elements], item.error_var[:, run.elements]
            share = (run.elements.stop - run.elements.start) / frame_format.layout.data_elements
            powers += share * error_power(symbols.mT, error_var.mT, run.constellations)
        streams = [user.streams for user in frame_format.users]
        streams = streams if len(streams) == users else [range(frame_format.layout.streams)] * users
        return [powers[:, each.start : each.stop].mean(1).tolist() for each in streams]

    def _is_silent(self, item: Symbols, frame: int, user: int) -> bool:
        """Whether one of several coded users has sent nothing in a frame that others have."""
        users = (item.format or self.waveform.format).coded_users
        if len(users) < 2:
            return False
        sinr = (1 / item.error_var[frame]).mean(0)
        return bool(sinr[users[user].streams].max() < min(_SILENT_SINR, sinr.max() / 10))

    def _is_echo(self, packet: Packet) -> bool:
        """Whether this is the last packet again, from a frame that overlaps that one's."""
        last = self._last.get(packet.user)
        if packet.crc_ok is False:
            return False
        self._last[packet.user] = packet
        return (
            last is not None
            and 0 < packet.sample - last.sample < self._overlap_samples
            and (packet.frame, packet.payload) == (last.frame, last.payload)
        )


def warm_up_synchroniser(waveform: Waveform, device: torch.device | str) -> None:
    """Find a few frames, so that kernels compile now rather than while a live source waits."""
    frames = waveform.transmit([b""] * 4)
    sent = np.concatenate([*frames, np.zeros_like(frames[0])]).astype(np.complex64)
    for values, offset_hz in ((sent, None), (sent + 1, 1e-3)):  # then resampled and cleaned
        for _ in synchroniser_for(waveform, device, offset_hz=offset_hz).run([Samples(values)]):
            pass
