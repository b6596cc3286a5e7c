"""The turbo loop: from synchronised grids to soft symbols, soft bits and checked payloads.

    estimate -> detect -> decode -> feed back -> refit -> detect -> decode -> ...

The first pass is iteration zero. In each later one, the decoder's extrinsic soft bits are priors
for the detector, and with the detector's own they make pilots of the data.
`argand.phy.iterations` says which frames take which steps.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from argand.errors import ArgandError
from argand.fec import Decoded
from argand.phy.backend import Backend, Effort, Workspace
from argand.phy.detection import Detection
from argand.phy.estimation.design import pilot_design
from argand.phy.estimation.fitting import ChannelFitter, KnownChannel
from argand.phy.hardware.facts import FrameFacts
from argand.phy.hardware.fitting import Lesson
from argand.phy.hardware.radios import Radios
from argand.phy.iterations import Allow, Policy, allow_all
from argand.phy.transfers import download, upload
from argand.waveform import FrameFormat, FrameLayout, Waveform

_FEW_NOISE_SAMPLES = 12  # pilots that leave the noise fewer degrees of freedom cannot give the SNR
_SNR_REFITS = 2


class StreamPhases(NamedTuple):
    """For frames whose streams rotate, each at its own rate.

    Attributes:
        steadied: the grids on the format's own bins, with that rotation taken out of their pilots.
        phase: [frame, stream, symbol] complex; the rotation.
    """

    steadied: Tensor
    phase: Tensor


class Reception(NamedTuple):
    """A receiver's results for a batch of frames, in host memory.

    Attributes:
        symbols: [frame, element, stream] complex; soft and unbiased.
        error_var: [frame, element, stream].
        llr: [frame, element, stream, bit]; the detector's, before the decoder.
        decoded: for each coded user, the payloads.
        snr_db: [frame]; per stream and antenna.
        rounds: [frame]; how many turbo iterations each took after the first pass.
        lessons: impairment models to store, each with the index of the frame that gave it.
        channel: [frame, rx, stream, symbol, bin] complex, on the grids' scale and bins; the last
            estimate. None unless the receiver `keeps_channel`.
    """

    symbols: Tensor
    error_var: Tensor
    llr: Tensor
    decoded: list[Decoded]
    snr_db: Tensor
    rounds: Tensor
    lessons: tuple[tuple[int, Lesson], ...] = ()
    channel: Tensor | None = None

    @classmethod
    def of(
        cls, detection: Detection, decoded: list[Decoded], snr_db: Tensor, rounds: Tensor
    ) -> "Reception":
        """From a detection in a detector's own axes, and on its device."""
        *parts, snr_db = download([*detection, snr_db])
        symbols, error_var, llr = (part.movedim(-1, 1) for part in parts)
        return cls(symbols, error_var, llr, decoded, snr_db, rounds)

    @property
    def passed(self) -> np.ndarray:
        """[frame, coded user] bool: whether the payload has passed its CRC."""
        by_user = [user.crc_ok.all(1) for user in self.decoded]
        return np.array(by_user, bool).reshape(-1, len(self.rounds)).T


def measure_snr_db(work: Workspace, layout: FrameLayout) -> Tensor:
    """The SNR of frames that are done. Where pilots are too few to show the noise, the data do."""
    if pilot_design(layout).noise_samples < _FEW_NOISE_SAMPLES:
        frames = np.arange(work.frames)
        passed = [decoder.crc_ok.any(1) for decoder in work.decoders]
        if np.any(passed):
            work.feed_back(frames[np.any(passed, 0)])
        for _ in range(_SNR_REFITS):
            work.refit(frames, interference=np.zeros(len(frames), bool))
    return work.snr_db()


class Receiver:
    """Runs the turbo loop on a backend. Threads may share one.

    Args:
        rounds: the most turbo iterations for one frame.
        packets_only: nobody will look at the symbols. So coded frames try cheaper detectors first,
            and a GPU gives only what `Workspace.brief` says.

    Attributes:
        surveys: learn the radios from a frame now and then, even if it has no need of that.
        keeps_channel: return each frame's channel estimate too.
    """

    surveys = keeps_channel = False

    def __init__(
        self, waveform: Waveform, backend: Backend, rounds: int = 0, packets_only: bool = False
    ) -> None:
        self.waveform = waveform
        self.backend = backend
        self.rounds = rounds
        self.packets_only = packets_only

    @property
    def device(self) -> torch.device:
        """Where it takes its grids."""
        return self.backend.device

    @property
    def fitter(self) -> ChannelFitter:
        """The PyTorch form of its channel estimation, for the waveform's usual format."""
        return self.backend.fitter(self.waveform.format)

    def __call__(
        self,
        y: Tensor,
        allow: Allow = allow_all,
        known: KnownChannel | None = None,
        frame_format: FrameFormat | None = None,
        phases: StreamPhases | None = None,
        facts: FrameFacts | None = None,
    ) -> Reception:
        """Receive frames of one format, by default the waveform's usual one.

        Args:
            y: [frame, rx, symbol, bin] complex over the waveform's band, at any scale.
            known: the channel on those same bins, if it need not be estimated.
        """
        frame_format = frame_format or self.waveform.format
        policy = self.policy(allow)
        uncoded = partial(policy.iterate_uncoded, elements=frame_format.layout.data_elements)
        iterate = policy.iterate_coded if frame_format.coded_users else uncoded
        return self._receive(y, frame_format, iterate, known, phases, facts)

    def policy(self, allow: Allow) -> Policy:
        """Its loops, for a batch that may take the passes that `allow` grants."""
        return Policy(
            most_rounds=self.rounds,
            allow=allow,
            saves_effort=self._saves_effort,
            cancels=self.backend.cancels,
            packets_only=self.packets_only,
            surveys=self.surveys and self.rounds > 0,
        )

    def equalise(
        self, y: Tensor, frame_format: FrameFormat, phases: StreamPhases | None = None
    ) -> Reception:
        """Only estimate the channel and apply LMMSE. Nothing is decoded."""

        def detect(radios: Radios, rounds: np.ndarray) -> None:
            radios.work.detect(np.arange(len(rounds)), Effort.LINEAR)

        return self._receive(y, frame_format, detect, phases=phases, needs_symbols=True)

    def with_erasures(
        self,
        y: Tensor,
        frame_format: FrameFormat,
        elements: int,
        phases: StreamPhases | None = None,
    ) -> Reception:
        """Take one pass, in which the decoders are told nothing of the first data `elements`."""

        def decode(radios: Radios, rounds: np.ndarray) -> None:
            work, frames = radios.work, np.arange(len(rounds))
            work.detect(frames, Effort.FULL)
            erased = work.llr[..., :elements]
            kept = erased.clone()  # a header may lie there, and stands far more harm
            erased.zero_()
            work.decode(frames, patient=np.ones(len(frames), bool))
            erased.copy_(kept)

        return self._receive(y, frame_format, decode, phases=phases)

    @torch.no_grad()
    def _receive(
        self,
        y: Tensor,
        frame_format: FrameFormat,
        steps: Callable[[Radios, np.ndarray], None],
        known: KnownChannel | None = None,
        phases: StreamPhases | None = None,
        facts: FrameFacts | None = None,
        needs_symbols: bool = False,
    ) -> Reception:
        """Fit each workspace's frames to their pilots, and take them through `steps`."""
        face = self.waveform.layout.symbols, len(self.waveform.layout.subcarriers)
        if y.ndim != 4 or y.shape[2:] != face:
            raise ArgandError(f"grids must be [frame, rx, {face[0]}, {face[1]}], got {[*y.shape]}")
        channel = None
        if self.keeps_channel:
            streams = frame_format.layout.streams
            channel = torch.zeros(*y.shape[:2], streams, *face, dtype=torch.cfloat, device="cpu")
        window = ..., slice(None), slice(None)
        if frame_format.layout is not self.waveform.layout:
            window = self.window(frame_format)
            y, known = y[window], known and known.within(window)
        fitted = phases.steadied if phases else y
        plan = self.backend.plan(frame_format, y.shape[1], known is not None)
        count, elements = len(y), frame_format.layout.data_elements
        outputs, rounds = plan.outputs(count), np.zeros(count, np.int32)
        snr_db, decoded, briefs = [], [], []
        lessons: dict[int, Lesson] = {}
        facts = facts or FrameFacts(np.arange(count))
        for first in range(0, count, plan.most_frames):
            some = slice(first, first + plan.most_frames)
            grids, *out = (part[some] for part in (fitted, *outputs))
            with plan.estimate(grids, known and known.take(some), Detection(*out)) as work:
                if phases:
                    work.rotate(y[some], phases.phase[some])
                its_facts = facts.take(some)
                taken_out = partial(its_facts.taken_out, self.waveform, window)
                link = self.backend, frame_format, taken_out
                radios = Radios(work, *link, y[some], Detection(*out), its_facts)
                steps(radios, rounds[some])
                snr_db.append(measure_snr_db(work, frame_format.layout))
                decoded.append([decoder.decoded() for decoder in work.decoders])
                if self.packets_only and not needs_symbols:
                    briefs.append(work.brief(self.waveform.soft_elements(frame_format)))
                if channel is not None:
                    for frame, h in enumerate(channel[some]):
                        h[window] = work.channel(frame).h[0].cpu()
                lessons |= radios.learn()
        if briefs and briefs[0]:
            outputs = Detection(*map(_joined, zip(*briefs, strict=True)))
        else:
            outputs = Detection(*(part[..., :elements] for part in outputs))
        by_user = [Decoded.joined(parts) for parts in zip(*decoded, strict=True)]
        reception = Reception.of(outputs, by_user, _joined(snr_db), torch.from_numpy(rounds))
        return reception._replace(lessons=tuple(lessons.items()), channel=channel)

    def window(self, frame_format: FrameFormat) -> tuple[Any, slice, slice]:
        """The index of a format's symbols and bins, in grids over the waveform's band."""
        link, layout = self.waveform.layout, frame_format.layout
        if layout.fft_size != link.fft_size or layout.symbols > link.symbols:
            raise ArgandError("a frame's format must have the waveform's FFT, and no more symbols")
        if layout.band.start < link.band.start or layout.band.stop > link.band.stop:
            raise ArgandError("a frame's format must lie within the waveform's band")
        first = layout.band.start - link.band.start
        return ..., slice(layout.symbols), slice(first, first + len(layout.subcarriers))

    @torch.no_grad()
    def warm_up(
        self,
        antennas: int,
        known: bool = False,
        hardware: bool = True,
        frame_format: FrameFormat | None = None,
    ) -> None:
        """Take every step once, so that kernels compile now rather than while a live source waits.

        Args:
            known: for frames that bring their channel.
            hardware: take the steps of the radios' model too, which most signals never need.
            frame_format: one with another number of streams than the waveform's usual one.
        """
        frame_format = frame_format or self.waveform.format
        layout = frame_format.layout
        shape = antennas, layout.streams, layout.symbols, len(layout.subcarriers)
        noise = torch.randn(
            1, *shape, dtype=torch.cfloat, generator=torch.Generator().manual_seed(0)
        )
        h = upload(noise, self.device)
        plan, frames = self.backend.plan(frame_format, antennas, known), np.arange(1)
        cheap = self._saves_effort and (frame_format.coded_users or self.waveform.varies_by)
        y, out = h[:, :, 0], plan.outputs(1)
        with plan.estimate(y, KnownChannel(h) if known else None, out) as work:
            work.detect(frames, Effort.FULL)
            work.decode(frames, np.ones(1, bool))
            if self.rounds:
                work.feed_back(frames)
                work.refit(frames, interference=np.ones(len(frames), bool))
            if cheap:
                work.detect(frames, Effort.CANCELLING)
                work.detect(frames, Effort.LINEAR)
            work.snr_db()
            if self.keeps_channel:
                work.channel(0)
            if hardware and self.rounds and self.backend.models_radios:
                facts = FrameFacts(frames)
                window = self.window(frame_format)
                taken_out = partial(facts.taken_out, self.waveform, window)
                Radios(work, self.backend, frame_format, taken_out, y, out, facts).warm_up()

    @property
    def _saves_effort(self) -> bool:
        """Whether coded frames try cheaper detectors first."""
        return self.packets_only and self.rounds > 0


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([*parts])
